# For comparing backends' completions as text. Nothing is executed, so this gives no pass@1.
task: humaneval_text_local
custom_dataset: !function local_data.humaneval
test_split: test
output_type: generate_until
doc_to_text: "{{prompt}}"
doc_to_target: "{{canonical_solution}}"
generation_kwargs: {until: ["\nclass", "\ndef", "\n#", "\nif", "\nprint"], do_sample: false}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
