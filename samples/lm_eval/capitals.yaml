# A generation task. A language model wrote its questions, to test the server and not to rank models.
task: capitals
dataset_path: json
dataset_kwargs:
  data_files:
    test: capitals.jsonl
test_split: test
output_type: generate_until
doc_to_text: "Country: France\nCapital: Paris\n\nCountry: {{country}}\nCapital:"
doc_to_target: capital
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 8
  temperature: 0
filter_list:
  - name: trimmed
    filter:
      - function: remove_whitespace
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
