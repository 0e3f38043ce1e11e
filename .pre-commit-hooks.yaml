# The hooks always run, because a commit that only deletes a source passes them no file.
- id: kbuild-check
  name: kbuild check
  description: Check that each kernel builds on the CUDA release that its manifest declares.
  entry: kbuild check --changed
  language: python
  always_run: true
  require_serial: true

- id: kbuild-fix
  name: kbuild check --fix
  description: Raise the min_cuda values that are too low.
  entry: kbuild check --changed --fix
  language: python
  always_run: true
  require_serial: true

- id: kbuild-verify
  name: kbuild verify --lock
  description: Renew the stale proofs in kbuild.lock, with the toolkits on this machine.
  entry: kbuild verify --lock
  language: python
  always_run: true
  pass_filenames: false
  require_serial: true
