# Use this file with: seamkit exec -c seamkit.yaml -- COMMAND
# Every key is optional. Outside rules, paths are relative to this file.
# `seamkit config -c seamkit.yaml` shows the result, and `seamkit doctor -c seamkit.yaml` tests it.

# The directory to work in. The sandbox gets a private copy of it, without denied files.
workspace: .

provider: {type: local}
#provider: {type: local, mount: true}   # in place, for a workspace that is too large to copy
#provider: {type: docker, image: "python:3.15-slim"}
#provider: {type: ssh, host: build, user: me}
#provider: {type: e2b, template: base}
#provider: {type: command, argv: [kubectl, exec, -i, mypod, --]}

# By default: the workspace is writable, the system is readable, .env is hidden, no network.
policy:
  allow:
    #read: [/data]                  # literal paths, in addition to the defaults
    #write: [src, tests]            # instead of the whole workspace
    #hosts: [api.example.com, "*.example.org"]
  deny:
    #read: [secrets/, "*.pem"]      # gitignore patterns; quote those that start with *
    #write: ["*.lock"]
    #commands: [git push]
  ask:
    #commands: [rm]
  #without: [env-files]             # built-in deny rules to disable
  #limits: {timeout: 10m, memory: 2GiB, cpus: 2, processes: 512}

#env: {set: {CI: "1"}, pass: [CUDA_VISIBLE_DEVICES]}
#shell: {init: "source .venv/bin/activate"}   # for the bash tool, not for seamkit exec
#ports: [5173]                      # forwarded to this machine's loopback
#plugins: [files, shell]
#audit: ~/logs/audit.jsonl          # the default is in your state directory
