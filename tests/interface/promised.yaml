# What users' programs may rely on. Nothing leaves this file, and a new name needs no entry until
# its release.

# As `python -m tests.interface.survey` prints it. In calls and keys, a name with no default is
# required, order matters up to the `*`, and `**` takes any keyword.
surveyed:
  names in onnxmill.__all__: >
    BadInputError Completion ExportResult GateRefusalError Model OnnxmillError Request RequestError
    Summary export generate load parse_request
  attributes of onnxmill.BadInputError: >
    exit_code
  bases of onnxmill.BadInputError: >
    OnnxmillError Exception
  attributes of onnxmill.Completion: >
    body chat choices finish_reason text token_ids usage
  call onnxmill.Completion.body: >
    id model created
  attributes of onnxmill.Completion.choices: >
    finish_reason index logprobs text token_ids
  attributes of onnxmill.Completion.choices.logprobs: >
    logprob text_offset token token_id top utf8
  attributes of onnxmill.Completion.usage: >
    body completion_tokens prompt_tokens total_tokens
  call onnxmill.Completion.usage.body: >
  call onnxmill.Completion: >
    choices usage chat
  attributes of onnxmill.ExportResult: >
    name parity precision provider reason ref report revision size tag tagged_version text uri
    verdict version work
  call onnxmill.ExportResult.text: >
  attributes of onnxmill.ExportResult.parity: >
    max_logit_error mean_kl p99_kl positions prompts top1_agreement worst_prompt worst_prompt_kl
  attributes of onnxmill.GateRefusalError: >
    exit_code
  bases of onnxmill.GateRefusalError: >
    OnnxmillError Exception
  attributes of onnxmill.Model: >
    generate generation limits logits run spec stream threads tokenizer
  call onnxmill.Model.generate: >
    requests * **
  call onnxmill.Model.generation: >
    observe=null now=null
  call onnxmill.Model.logits: >
    token_ids last=null
  call onnxmill.Model.run: >
    requests * on_step=null observe=null now=null
  call onnxmill.Model.stream: >
    request * **
  call onnxmill.Model: >
    folder threads=null memory=null session_options=null max_slots=null chunk_size=null
  attributes of onnxmill.OnnxmillError: >
    exit_code
  bases of onnxmill.OnnxmillError: >
    Exception
  attributes of onnxmill.Request: >
    body default_max_tokens echo frequency_penalty ignore_eos json_schema logit_bias logprobs
    max_tokens messages min_p model n num_beams parse_special_tokens plain presence_penalty prompts
    repetition_penalty seed seeded skip_special_tokens stop stop_token_ids temperature top_k top_p
    url
  call onnxmill.Request.body: >
  call onnxmill.Request.seeded: >
    job_seed row_id
  attributes of onnxmill.Request.messages: >
    content name role
  attributes of onnxmill.RequestError: >
    body code exit_code param
  call onnxmill.RequestError.body: >
  call onnxmill.RequestError: >
    message code="invalid_value" param=null
  bases of onnxmill.RequestError: >
    BadInputError OnnxmillError Exception
  attributes of onnxmill.Summary: >
    answered completion_tokens cut_off_by_length error_counts errors errors_by_kind files finished
    first_error format_version input job model model_version output prompt_tokens reason rows
    seconds sha256 started status text tokens_per_second
  call onnxmill.Summary.error_counts: >
  call onnxmill.Summary.text: >
  call onnxmill.export: >
    source * **
  call onnxmill.generate: >
    input model output * **
  call onnxmill.load: >
    ref store=null threads=null session_options=null * memory=null
  call onnxmill.parse_request: >
    source defaults=null * url=null simple=false raw=false system=null
  call onnxmill.Request: >
    * model=null max_tokens=null n=1 num_beams=1 temperature=1.0 top_p=1.0 top_k=0 min_p=0.0
    seed=null frequency_penalty=0.0 presence_penalty=0.0 repetition_penalty=1.0 logit_bias={}
    ignore_eos=false echo=false stop_token_ids=[] skip_special_tokens=true
    parse_special_tokens=false messages=[] prompts=[] plain=false stop=[] logprobs=null
    json_schema=null
  call onnxmill.Model.tokenizer.encode: >
    text add_special_tokens=true spec=null
  names in benchmarks.peers: >
    WORK LLAMA_THREADS run python_for openvino_model genai_model llama_program gguf_model made_path
    model_name
  call benchmarks.peers.run: >
    * command
  call benchmarks.peers.python_for: >
    peer
  call benchmarks.peers.openvino_model: >
    model precision
  call benchmarks.peers.genai_model: >
    model variant
  call benchmarks.peers.llama_program: >
    name
  call benchmarks.peers.gguf_model: >
    model kind importance_text=null
  call benchmarks.peers.made_path: >
    model name
  call benchmarks.peers.model_name: >
    model
  call `onnxmill`: >
    * --version=false
  call `onnxmill export`: >
    SOURCE * --name=null --revision=null --precision=null --max-size=null --method=null
    --kv-cache=null --provider=null --exporter=null --trust-remote-code=null
    --no-trust-remote-code=null --tag=null --force=false --work-dir=null --store=null --json=false
  call `onnxmill up`: >
    * --configs=null --store=null --webhook=null --port=4200 --pool=null --json=false
  call `onnxmill generate`: >
    INPUT * --json=false --model --output --threads=null --memory=null --session-options=null
    --store=null --format="jsonl" --max-error-rate=0.05 --workers=null --scheduler=null
    --prompt-column=null --template=null --system=null --raw=false --encoding=null --max-tokens=null
    --temperature=null --top-p=null --top-k=null --min-p=null --seed=0 --n=null --num-beams=null
    --stop=null --stop-token-ids=null --frequency-penalty=null --presence-penalty=null
    --repetition-penalty=null --logit-bias=null --logprobs=null --echo=false --ignore-eos=false
    --response-format=null --skip-special-tokens=true --no-skip-special-tokens=null
    --parse-special-tokens=false --limit=null --retry-errors=false --overwrite=false
  call `onnxmill check`: >
    INPUT * --model=null --store=null --json=false --prompt-column=null --template=null
    --system=null --raw=false --encoding=null --max-tokens=null --temperature=null --top-p=null
    --top-k=null --min-p=null --seed=0 --n=null --num-beams=null --stop=null --stop-token-ids=null
    --frequency-penalty=null --presence-penalty=null --repetition-penalty=null --logit-bias=null
    --logprobs=null --echo=false --ignore-eos=false --response-format=null
    --skip-special-tokens=true --no-skip-special-tokens=null --parse-special-tokens=false
    --limit=null
  call `onnxmill status`: >
    OUTPUT * --watch=false --json=false
  call `onnxmill bench`: >
    REF * --input-tokens=128 --new-tokens=32 --batch-size=1 --num-beams=1 --warmup=2 --iterations=10
    --threads=null --memory=null --session-options=null --store=null --json=false
  call `onnxmill api`: >
    CONFIG * --host=null --port=null --threads=null --memory=null --session-options=null
    --json=false
  call `onnxmill pull`: >
    REF FOLDER * --store=null --json=false
  call `onnxmill models`: >
    *
  call `onnxmill models list`: >
    NAME=null * --store=null --json=false
  call `onnxmill models show`: >
    REF * --store=null --json=false
  call `onnxmill models tag`: >
    REF TAG=null * --rollback=false --remove=false --store=null --json=false
  call `onnxmill models verify`: >
    REF=null * --store=null --json=false
  call `onnxmill models prune`: >
    NAME=null * --keep=0 --older-than="30d" --release=null --apply=false --store=null --json=false
  deployments in prefect.yaml: >
    export/gemma-2b export/gemma2-2b export/llama3-8b export/llama3.1-8b export/llama3.2-1b
    export/llama3.2-3b export/mistral-7b export/phi3-mini-128k export/phi3-mini
    export/phi3-small-128k export/phi3-small export/phi3.5-mini export/phi4-mini export/phi4
    export/qwen2.5-1.5b export/qwen3-4b export/smollm2-1.7b export/smollm2-135m export/smollm2-360m
    generate/batch export-and-generate/batch
  flows: >
    export:onnxmill.flows.export.export generate:onnxmill.flows.generate.generate
    export-and-generate:onnxmill.flows.export_and_generate.export_and_generate
    inbox:onnxmill.flows.inbox.inbox
  call onnxmill.flows.export.export: >
    source name=null revision=null precision=null max_size=null method=null provider=null
    exporter=null trust_remote_code=null tag=null force=false store=null work_dir=null kv_cache=null
  call onnxmill.flows.generate.generate: >
    input model output store=null * prompt_column=null template=null system=null raw=false
    encoding=null max_tokens=null temperature=null top_p=null top_k=null min_p=null seed=0 n=null
    num_beams=null stop=null stop_token_ids=null frequency_penalty=null presence_penalty=null
    repetition_penalty=null logit_bias=null logprobs=null echo=false ignore_eos=false
    response_format=null skip_special_tokens=true parse_special_tokens=false format="jsonl"
    max_error_rate=0.05 threads=null memory=null session_options=null workers=null scheduler=null
    limit=null retry_errors=false overwrite=false
  call onnxmill.flows.export_and_generate.export_and_generate: >
    source input output revision=null precision=null trust_remote_code=null max_tokens=null
    temperature=null limit=null store=null
  call onnxmill.flows.inbox.inbox: >
    inbox outbox model store=null * defaults=null format="jsonl" max_error_rate=0.05 threads=null
    memory=null session_options=null workers=null scheduler=null
  keys of recipe: >
    * source name description=null revision=null precision provider="cpu" exporter="native"
    trust_remote_code=false patches=[] method="gptq" max_size=null kv_cache="auto" calibration={}
    gate={} optimum={} tag="latest" schedule=null
  keys of recipe.patches: >
    * name edits
  keys of recipe.patches.edits: >
    * file new code=null definition=null extend=null text=null
  keys of recipe.calibration: >
    * prompts=null tokens=12288 seed=0
  keys of recipe.gate: >
    * max_kl=null max_prompt_kl=null max_logit_error=null prompts=null prompt_count=32
    positions=2048 max_length=16384
  keys of recipe.optimum: >
    * quantizer="rotated" exclude_nodes=[]
  keys of recipe.schedule: >
    * cron=null interval=null timezone="UTC"
  keys of inbox: >
    * threads=null memory=null session_options=null model store=null format="jsonl"
    max_error_rate=0.05 workers=null scheduler=null inbox outbox defaults={} name schedule=null
  keys of inbox.session_options: >
    * graph_optimization_level="all" intra_op_num_threads=null session_config_entries={}
  keys of inbox.defaults: >
    * prompt_column=null template=null system=null raw=false encoding=null max_tokens=null
    temperature=null top_p=null top_k=null min_p=null seed=0 n=null num_beams=null stop=null
    stop_token_ids=null frequency_penalty=null presence_penalty=null repetition_penalty=null
    logit_bias=null logprobs=null echo=false ignore_eos=false response_format=null
    skip_special_tokens=true parse_special_tokens=false
  keys of inbox.schedule: >
    * cron=null interval=null timezone="UTC"
  keys of api: >
    * threads=null memory=null session_options=null model store=null host="127.0.0.1" port=8000
    api_key=null max_requests=256 max_body_size="2MB"
  keys of api.session_options: >
    * graph_optimization_level="all" intra_op_num_threads=null session_config_entries={}
  routes: >
    GET:/health GET:/v1/models GET:/v1/models/{name:path} HEAD:/health HEAD:/v1/models
    HEAD:/v1/models/{name:path} POST:/v1/chat/completions POST:/v1/completions
  variables: >
    ONNXMILL_API_KEY ONNXMILL_BENCHMARKS ONNXMILL_CACHE ONNXMILL_CACHE_SIZE ONNXMILL_CONFIGS
    ONNXMILL_DEBUG ONNXMILL_OUTAGE_SECONDS ONNXMILL_SAVE_SECONDS ONNXMILL_STAGE_TIMEOUT
    ONNXMILL_STORE ONNXMILL_WEBHOOK

# Beside `onnxmill.__all__`, the flows and `benchmarks.peers`.
imports:
  - onnxmill.cli.main:app
  - onnxmill.cli.output:print_note
  - onnxmill.cli.output:printable
  - onnxmill.cli.output:show_logs
  - onnxmill.cli.output:show_progress
  - onnxmill.cli.server:prefect_api
  - onnxmill.errors:OnnxmillError
  - onnxmill.flows.deployments:prepare_pool

# Run with `python -m`.
programs:
  - onnxmill.__main__
  - benchmarks.accuracy
  - benchmarks.build
  - benchmarks.exactness
  - benchmarks.faults
  - benchmarks.full_size
  - benchmarks.gate
  - benchmarks.job
  - benchmarks.mixed
  - benchmarks.scale
  - benchmarks.speed

# Each with a value that it takes.
request fields:
  best_of: 1
  echo: true
  frequency_penalty: 0.5
  function_call: none
  functions: []
  ignore_eos: true
  logit_bias: {"42": -100}
  logprobs: 5
  max_completion_tokens: 8
  max_tokens: 8
  messages: [{role: developer, content: Be brief.}, {role: user, content: Hi, name: Ada}]
  metadata: {team: support}
  min_p: 0.1
  modalities: [text]
  model: support-bot
  n: 2
  num_beams: 2
  parallel_tool_calls: false
  parse_special_tokens: true
  prediction: {type: content, content: Hello}
  presence_penalty: 0.5
  prompt: [[1, 2], [3]]
  prompt_cache_key: greetings
  prompt_cache_options: {}
  prompt_cache_retention: 24h
  repetition_penalty: 1.1
  response_format: {type: json_object}
  safety_identifier: ada
  seed: 1
  service_tier: auto
  skip_special_tokens: false
  stop: [END]
  stop_token_ids: [2]
  store: false
  stream: false
  stream_options: {include_usage: true}
  suffix: ""
  temperature: 0.5
  tool_choice: none
  tools: []
  top_k: 40
  top_logprobs: 20
  top_p: 0.9
  user: ada
  verbosity: medium
