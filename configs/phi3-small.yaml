description: Phi-3-small, 7.4B, with an 8k context.
source: microsoft/Phi-3-small-8k-instruct
# The gate runs the model's own Python code, so the trust covers this one commit.
revision: 1535ae26fb4faada95c6950e8bc6e867cdad6b00
trust_remote_code: true
