task: winogrande_local
custom_dataset: !function local_data.winogrande
test_split: test
output_type: multiple_choice
doc_to_text: !function local_data.winogrande_answer
doc_to_choice: !function local_data.winogrande_contexts
doc_to_target: !function local_data.winogrande_ending
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
