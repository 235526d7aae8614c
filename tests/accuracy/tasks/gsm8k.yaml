# Every problem follows the same five examples. The last number written is the answer.
task: gsm8k_local
custom_dataset: !function local_data.gsm8k
test_split: test
fewshot_split: train
fewshot_config: {sampler: first_n}
num_fewshot: 5
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{answer}}"
generation_kwargs: {until: ["Question:", "</s>", "<|im_end|>"], do_sample: false}
filter_list:
  - name: last-number
    filter:
      - {function: regex, regex_pattern: '-?\d[\d,]*(?:\.\d+)?', group_select: -1}
      - {function: take_first}
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    regexes_to_ignore: [",", "(?s).*#### "]
