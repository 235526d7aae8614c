task: arc_challenge_local
custom_dataset: !function local_data.arc_challenge
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question.stem}}\nAnswer:"
doc_to_choice: !function local_data.arc_choices
doc_to_target: !function local_data.arc_answer
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_norm, aggregation: mean, higher_is_better: true}
