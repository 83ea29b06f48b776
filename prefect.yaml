# Deploys to a work pool what `onnxmill up` serves. The workers have onnxmill installed.
#
#   export ONNXMILL_STORE=s3://bucket/prefix     # required; ONNXMILL_WEBHOOK is optional
#   prefect work-pool create --type process onnxmill
#   prefect --no-prompt deploy --all
name: onnxmill

build:
  - onnxmill.flows.deployments.prepare_pool:
      id: prepared
      store: "{{ $ONNXMILL_STORE }}"
pull: []

definitions:
  common: &common
    tags: [onnxmill]
    concurrency_limit: 1
    work_pool:
      name: onnxmill
      job_variables:
        env:
          ONNXMILL_STORE: "{{ prepared.store }}"
          PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"
          PREFECT_CLIENT_MAX_RETRIES: "8"
  export: &export
    <<: *common
    entrypoint: onnxmill.flows.export.export
    description: Export the recipe's model, and publish it if it passes the gate.
  store: &store "{{ prepared.store }}"

deployments:
  - {<<: *export, name: gemma-2b, parameters: {source: gemma-2b, store: *store}}
  - {<<: *export, name: gemma2-2b, parameters: {source: gemma2-2b, store: *store}}
  - {<<: *export, name: gemma3-1b, parameters: {source: gemma3-1b, store: *store}}
  - {<<: *export, name: gemma3-4b, parameters: {source: gemma3-4b, store: *store}}
  - {<<: *export, name: gemma4-26b-a4b, parameters: {source: gemma4-26b-a4b, store: *store}}
  - {<<: *export, name: gemma4-e2b, parameters: {source: gemma4-e2b, store: *store}}
  - {<<: *export, name: gpt-oss-20b, parameters: {source: gpt-oss-20b, store: *store}}
  - {<<: *export, name: granite3.1-1b-a400m, parameters: {source: granite3.1-1b-a400m, store: *store}}
  - {<<: *export, name: granite3.3-8b, parameters: {source: granite3.3-8b, store: *store}}
  - {<<: *export, name: lfm2-1.2b, parameters: {source: lfm2-1.2b, store: *store}}
  - {<<: *export, name: llama3-8b, parameters: {source: llama3-8b, store: *store}}
  - {<<: *export, name: llama3.1-8b, parameters: {source: llama3.1-8b, store: *store}}
  - {<<: *export, name: llama3.2-1b, parameters: {source: llama3.2-1b, store: *store}}
  - {<<: *export, name: llama3.2-3b, parameters: {source: llama3.2-3b, store: *store}}
  - {<<: *export, name: ministral-8b, parameters: {source: ministral-8b, store: *store}}
  - {<<: *export, name: ministral3-3b, parameters: {source: ministral3-3b, store: *store}}
  - {<<: *export, name: mistral-7b, parameters: {source: mistral-7b, store: *store}}
  - {<<: *export, name: mixtral-8x7b, parameters: {source: mixtral-8x7b, store: *store}}
  - {<<: *export, name: olmo2-7b, parameters: {source: olmo2-7b, store: *store}}
  - {<<: *export, name: olmo3-7b, parameters: {source: olmo3-7b, store: *store}}
  - {<<: *export, name: phi3-mini-128k, parameters: {source: phi3-mini-128k, store: *store}}
  - {<<: *export, name: phi3-mini, parameters: {source: phi3-mini, store: *store}}
  - {<<: *export, name: phi3-small-128k, parameters: {source: phi3-small-128k, store: *store}}
  - {<<: *export, name: phi3-small, parameters: {source: phi3-small, store: *store}}
  - {<<: *export, name: phi3.5-mini, parameters: {source: phi3.5-mini, store: *store}}
  - {<<: *export, name: phi4-mini, parameters: {source: phi4-mini, store: *store}}
  - {<<: *export, name: phi4, parameters: {source: phi4, store: *store}}
  - {<<: *export, name: qwen2.5-1.5b, parameters: {source: qwen2.5-1.5b, store: *store}}
  - {<<: *export, name: qwen3-30b-a3b, parameters: {source: qwen3-30b-a3b, store: *store}}
  - {<<: *export, name: qwen3-4b, parameters: {source: qwen3-4b, store: *store}}
  - {<<: *export, name: qwen3.5-35b-a3b, parameters: {source: qwen3.5-35b-a3b, store: *store}}
  - {<<: *export, name: qwen3.5-4b, parameters: {source: qwen3.5-4b, store: *store}}
  - {<<: *export, name: smollm2-1.7b, parameters: {source: smollm2-1.7b, store: *store}}
  - {<<: *export, name: smollm2-135m, parameters: {source: smollm2-135m, store: *store}}
  - {<<: *export, name: smollm2-360m, parameters: {source: smollm2-360m, store: *store}}
  - {<<: *export, name: smollm3-3b, parameters: {source: smollm3-3b, store: *store}}
  - <<: *common
    entrypoint: onnxmill.flows.generate.generate
    name: batch
    description: Answer a file or a folder of prompts.
    parameters: {store: *store}
  - <<: *common
    entrypoint: onnxmill.flows.export_and_generate.export_and_generate
    name: batch
    description: Publish a model unless it is up to date, then answer prompts with it.
    parameters: {store: *store}
  - <<: *common
    entrypoint: onnxmill.flows.evaluate.evaluate
    name: batch
    description: Score models on a file with expected answers.
    parameters: {store: *store}
