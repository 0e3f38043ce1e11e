name: kbuild
description: Proves what a pull request changes with the real CUDA compilers, renews kbuild.lock after a push, and audits binaries.
inputs:
  paths:
    description: The manifests or folders to prove, separated by spaces. By default, the whole checkout.
    default: ""
  budget:
    description: On a pull request, the seconds after which no compile is started.
    default: "600"
  lock-budget:
    description: After a push, the same for renewing the lock. The next push goes on from there.
    default: "18000"
  verify:
    description: Set it to false in a job that only audits.
    default: "true"
  audit:
    description: Wheels, folders or binaries that an earlier step built, separated by spaces. Globs are expanded.
    default: ""
  audit-against:
    description: Those of an earlier build. A regression fails the job.
    default: ""
  audit-options:
    description: More options for `kbuild audit`, such as `--gpu H100 --driver 570`.
    default: ""
runs:
  using: composite
  steps:
    - name: Install kbuild
      shell: bash
      run: |
        python3 -m venv --system-site-packages "$RUNNER_TEMP/kbuild"
        "$RUNNER_TEMP/kbuild/bin/pip" install --quiet "${GITHUB_ACTION_PATH}[audit]" cuda-python
        echo "KBUILD_CACHE_DIR=$RUNNER_TEMP/kbuild-cache" >> "$GITHUB_ENV"
        echo "KBUILD_CACHE_MAX_SIZE=${KBUILD_CACHE_MAX_SIZE:-3G}" >> "$GITHUB_ENV"
    - name: Install micromamba, which fetches nvcc 12
      if: inputs.verify == 'true'
      uses: mamba-org/setup-micromamba@v2
    - if: inputs.verify == 'true'
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/kbuild-cache
        key: kbuild-${{ runner.os }}-${{ github.job }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: kbuild-${{ runner.os }}-${{ github.job }}-
    - name: Prove the change
      if: inputs.verify == 'true' && github.event_name != 'push'
      shell: bash
      env:
        BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
        BUDGET: ${{ inputs.budget }}
        PATHS: ${{ inputs.paths }}
      run: |
        read -ra paths <<< "$PATHS"
        verify=("$RUNNER_TEMP/kbuild/bin/kbuild" verify "${paths[@]}" --install --format github)
        if [ -z "$BASE" ]; then exec "${verify[@]}" --budget "$BUDGET"; fi
        git cat-file -e "$BASE^{commit}" 2> /dev/null || git fetch --quiet --depth=1 origin "$BASE"
        "${verify[@]}" --since "$BASE" --budget "$BUDGET"
        # The main branch believes a fresh line of the lock, so one that a pull request writes is audited.
        git diff --quiet --diff-filter=d "$BASE" -- '*kbuild.lock' || "${verify[@]}" --locked
    - name: Renew the lock
      if: inputs.verify == 'true' && github.event_name == 'push'
      shell: bash
      env:
        BUDGET: ${{ inputs.lock-budget }}
        PATHS: ${{ inputs.paths }}
      run: |
        read -ra paths <<< "$PATHS"
        status=0
        "$RUNNER_TEMP/kbuild/bin/kbuild" verify "${paths[@]}" --lock --install --format github --budget "$BUDGET" || status=$?
        git ls-files -z --modified --others --exclude-standard -- '*kbuild.lock' | xargs -0 -r git add --
        if ! git diff --cached --quiet; then
          git -c user.name='github-actions[bot]' -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit --quiet --message 'Renew kbuild.lock'
          # If the branch has moved on, the run for that push renews the lock, from the cache.
          git push --quiet || echo "::warning::kbuild.lock was not pushed: the branch has moved on, or is protected"
        fi
        exit "$status"
    - name: Audit the binaries
      if: ${{ !cancelled() && inputs.audit != '' }}
      shell: bash
      env:
        NEW: ${{ inputs.audit }}
        OLD: ${{ inputs.audit-against }}
        OPTIONS: ${{ inputs.audit-options }}
      run: |
        read -ra arguments <<< "$OPTIONS"
        for path in $OLD; do arguments+=(--strict --against "$path"); done
        for path in $NEW; do arguments=("$path" "${arguments[@]}"); done
        "$RUNNER_TEMP/kbuild/bin/kbuild" audit "${arguments[@]}" --format markdown | tee -a "$GITHUB_STEP_SUMMARY"
    - if: always() && inputs.verify == 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/kbuild-cache
        key: kbuild-${{ runner.os }}-${{ github.job }}-${{ github.run_id }}-${{ github.run_attempt }}
