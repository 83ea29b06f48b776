description: Phi-3-small, 7.4B, with a 128k context.
source: microsoft/Phi-3-small-128k-instruct
# No commit is pinned: a run stops, with the diff, if the code changed since the last export.
trust_remote_code: true
