"""Sample config and manifest files, and a query on a loaded config."""

FULL_CONFIG = """\
workspace: .
provider: {type: ssh, host: build, port: 22, key_file: ~/.ssh/id, known_hosts: hosts}
policy:
  allow: {read: [/data], write: [.], hosts: [api.example.com]}
  deny: {read: [secrets/], write: ["*.lock"], commands: [git push], hosts: [], tools: []}
  ask: {commands: [rm]}
  without: []
  limits: {timeout: 120, memory: 2GiB, cpus: 2, processes: 512}
env: {set: {CI: "1"}, pass: [CUDA_VISIBLE_DEVICES]}
shell: {init: "source /opt/env/bin/activate"}
ports: [5173]
plugins: [files, shell, {use: ./plugins/reviewer, secrets: [VISION_PROVIDER_KEY]}]
llm: {default: {type: openai, model: m, base_url: "https://llm.example", api_key_env: KEY}}
audit: ~/logs/audit.jsonl
ttl: 1h
"""

MANIFEST = """\
plugin:
  name: vision-reviewer
  entry: reviewer.py
  permissions: [image.read, model.invoke]
  network: {allow: [api.example-model.com]}
  filesystem: {read: [/workspace/assets], write: []}
  secrets: [VISION_PROVIDER_KEY]
"""


def get_patterns(config, effect="deny"):
    return [rule.pattern for rule in config.policy.rules if rule.effect == effect]
