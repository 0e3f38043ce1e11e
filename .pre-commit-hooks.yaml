# The hooks always run, because a commit that only deletes a source passes them no file. They are verbose,
# because pre-commit would hide their warnings. If you set `args`, end them with `--`.
- id: kbuild-check
  name: kbuild check
  description: Check that each kernel builds on the CUDA release that its manifest declares.
  entry: kbuild check --changed --budget 5
  args: ["--"]
  language: python
  always_run: true
  require_serial: true
  verbose: true
  stages: [pre-commit, pre-merge-commit, pre-push, manual]
  minimum_pre_commit_version: "3.2.0"

- id: kbuild-fix
  name: kbuild check --fix
  description: Raise the min_cuda values that are too low.
  entry: kbuild check --changed --budget 5 --fix
  args: ["--"]
  language: python
  always_run: true
  require_serial: true
  verbose: true
  stages: [pre-commit, pre-merge-commit, pre-push, manual]
  minimum_pre_commit_version: "3.2.0"

- id: kbuild-verify
  name: kbuild verify --lock
  description: Renew the stale proofs in kbuild.lock, with the toolkits on this machine.
  entry: kbuild verify --lock
  language: python
  always_run: true
  pass_filenames: false
  require_serial: true
  verbose: true
  stages: [pre-commit, pre-merge-commit, pre-push, manual]
  minimum_pre_commit_version: "3.2.0"
