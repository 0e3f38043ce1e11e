name: kbuild
description: Proves what a pull request changes with the real CUDA compilers, renews kbuild.lock after a push, and audits binaries.
inputs:
  paths:
    description: The manifests or folders to prove, separated by spaces or lines. By default, the whole checkout.
    default: ""
  budget:
    description: On a pull request, the seconds after which no compile is started.
    default: "600"
  lock-budget:
    description: After a push, the same for renewing the lock. The next push goes on from there.
    default: "18000"
  token:
    description: Opens a pull request with the lock if the branch is protected, and deletes the previous cache.
    default: ${{ github.token }}
  cache-name:
    description: Jobs with one name share a compile cache. Give each a name of its own if they prove different paths.
    default: kbuild
  verify:
    description: Set it to false in a job that only audits.
    default: "true"
  audit:
    description: Wheels, folders or binaries that an earlier step built, separated by spaces or lines. Globs are expanded.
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
    - name: Refuse a run that would prove nothing
      shell: bash
      env:
        EVENT: ${{ github.event_name }}
        VERIFY: ${{ inputs.verify }}
        AUDIT: ${{ inputs.audit }}
      run: |
        refuse() { echo "::error::$1"; exit 2; }
        case "$VERIFY" in
          true | True | TRUE)
            if [ "$EVENT" = pull_request_target ]; then
              refuse "pull_request_target checks out the base, with a token that can write; use pull_request"
            fi ;;
          false | False | FALSE) [ -n "$AUDIT" ] || refuse "verify is false and audit is empty, so there is nothing to do" ;;
          *) refuse "verify must be true or false" ;;
        esac
    - name: Install kbuild
      shell: bash
      run: |
        python3 -m venv --system-site-packages "$RUNNER_TEMP/kbuild"
        "$RUNNER_TEMP/kbuild/bin/pip" install --quiet "${GITHUB_ACTION_PATH}[audit]" cuda-python
        echo "KBUILD_CACHE_DIR=$RUNNER_TEMP/kbuild-cache" >> "$GITHUB_ENV"
        echo "KBUILD_CACHE_MAX_SIZE=${KBUILD_CACHE_MAX_SIZE:-2G}" >> "$GITHUB_ENV"
    - name: Trust the checkout
      if: inputs.verify == 'true'
      shell: bash
      # In a container job the checkout belongs to another user, and git refuses to read it.
      run: |
        if ! git rev-parse --git-dir > /dev/null 2>&1; then
          git config --global --add safe.directory "$PWD"
          git config --global --add safe.directory "$PWD/*"
        fi
    - name: Install micromamba, which fetches nvcc 12
      if: inputs.verify == 'true'
      uses: mamba-org/setup-micromamba@v2
    - id: restore
      if: inputs.verify == 'true'
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/kbuild-cache
        key: ${{ inputs.cache-name }}/${{ runner.os }}/${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ inputs.cache-name }}/${{ runner.os }}/
    - name: Find the base
      if: inputs.verify == 'true'
      shell: bash
      env:
        BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
        HEAD: ${{ github.event.pull_request.head.sha }}
        EVENT: ${{ github.event_name }}
      run: |
        read -ra parents <<< "$(git cat-file commit HEAD | sed -n '/^$/q; s/^parent //p' | tr '\n' ' ')"
        if [ -n "$HEAD" ] && [[ "$(git rev-list -n 20 HEAD | git cat-file --batch)" != *"$HEAD"* ]]; then
          echo "::error::the checkout does not hold the pull request; remove ref from actions/checkout"
          exit 2
        fi
        # The event's base can be older than the commit that GitHub merged the pull request into.
        if [ "$EVENT" = pull_request ] && [ "${#parents[@]}" = 2 ] && [ "$(git rev-parse HEAD)" != "$HEAD" ]; then
          BASE=${parents[0]}
        fi
        if [ -n "$BASE" ]; then
          git cat-file -e "$BASE^{commit}" 2> /dev/null || git fetch --quiet --depth=1 origin "$BASE"
        fi
        echo "$BASE" > "$RUNNER_TEMP/kbuild-base"
    - name: Prove the change
      if: inputs.verify == 'true' && (github.event_name != 'push' || startsWith(github.ref, 'refs/tags/'))
      shell: bash
      env:
        BUDGET: ${{ inputs.budget }}
        PATHS: ${{ inputs.paths }}
      run: |
        read -ra paths <<< "${PATHS//$'\n'/ }"
        base=$(cat "$RUNNER_TEMP/kbuild-base")
        verify=("$RUNNER_TEMP/kbuild/bin/kbuild" verify "${paths[@]}" --install --format github)
        if [ -z "$base" ]; then exec "${verify[@]}" --budget "$BUDGET"; fi
        "${verify[@]}" --since "$base" --budget "$BUDGET"
        # The main branch believes a fresh line of the lock, so one that a pull request writes is audited.
        git diff --quiet --diff-filter=d "$base" -- '*kbuild.lock' || "${verify[@]}" --since "$base" --locked
    - name: Renew the lock
      if: inputs.verify == 'true' && github.event_name == 'push' && !startsWith(github.ref, 'refs/tags/')
      shell: bash
      env:
        BUDGET: ${{ inputs.lock-budget }}
        PATHS: ${{ inputs.paths }}
        GH_TOKEN: ${{ inputs.token }}
        GIT_AUTHOR_NAME: github-actions[bot]
        GIT_AUTHOR_EMAIL: 41898282+github-actions[bot]@users.noreply.github.com
      run: |
        fail() { echo "::error::kbuild.lock was not delivered: $1"; exit 2; }
        read -ra paths <<< "${PATHS//$'\n'/ }"
        status=0
        env -u GH_TOKEN "$RUNNER_TEMP/kbuild/bin/kbuild" verify "${paths[@]}" --lock --install --format github \
          --budget "$BUDGET" || status=$?
        mapfile -d '' locks < <(git ls-files -z --modified --others --exclude-standard -- '*kbuild.lock')
        if [ "${#locks[@]}" = 0 ]; then exit "$status"; fi

        branch=${GITHUB_REF_NAME:-$(git branch --show-current)}
        git fetch --quiet origin "refs/heads/$branch" || fail "the branch '$branch' could not be fetched"
        if ! git diff --quiet HEAD FETCH_HEAD -- "${locks[@]}"; then
          echo "::notice::$branch has moved on, and has a newer kbuild.lock already"
          exit "$status"
        fi
        # The commit goes on the branch's tip, through an index of its own, so that later steps see the same checkout.
        export GIT_INDEX_FILE=$RUNNER_TEMP/kbuild-index GIT_COMMITTER_NAME=$GIT_AUTHOR_NAME GIT_COMMITTER_EMAIL=$GIT_AUTHOR_EMAIL
        git read-tree FETCH_HEAD
        git add -- "${locks[@]}"
        commit=$(git commit-tree "$(git write-tree)" -p FETCH_HEAD -m 'Renew kbuild.lock')
        if git push --quiet origin "$commit:refs/heads/$branch"; then exit "$status"; fi

        # No setting lets GITHUB_TOKEN push to a protected branch.
        offer=kbuild-lock/$branch
        git push --quiet --force origin "$commit:refs/heads/$offer" || fail "give the job contents: write"
        if [ -z "$(gh pr list --head "$offer" --json number --jq '.[].number')" ]; then
          gh pr create --base "$branch" --head "$offer" --title 'Renew kbuild.lock' --body "Proved on $(git rev-parse HEAD)." ||
            fail "it is on $offer; give the job pull-requests: write, and let Actions create pull requests"
        fi
        exit "$status"
    - name: Check every entry
      if: ${{ !cancelled() && inputs.verify == 'true' && steps.restore.outcome != 'skipped' }}
      shell: bash
      env:
        PATHS: ${{ inputs.paths }}
      run: |
        read -ra paths <<< "${PATHS//$'\n'/ }"
        base=$(cat "$RUNNER_TEMP/kbuild-base")
        check=("$RUNNER_TEMP/kbuild/bin/kbuild" check "${paths[@]}")
        status=0
        "${check[@]}" --format github || status=$?
        if [ "$status" != 1 ] || [ -z "$base" ]; then exit "$status"; fi

        # A copy of the whole folder has the submodules and the generated files too.
        copy=$(mktemp -d -p "$RUNNER_TEMP")
        cp -R . "$copy"
        git -C "$copy" -c safe.directory='*' checkout --quiet --force "$base"
        (cd "$copy" && "${check[@]}" --format json || true) > "$RUNNER_TEMP/kbuild-before.json"
        "${check[@]}" --format json > "$RUNNER_TEMP/kbuild-after.json" || true
        rm -rf "$copy"
        python3 - "$RUNNER_TEMP"/kbuild-{before,after}.json << 'END'
        import json, pathlib, sys

        def findings(path):
            report = json.loads(pathlib.Path(path).read_text() or '{"diagnostics": []}')
            keys = ("severity", "code", "manifest", "entry", "path", "message")
            return {tuple(one[key] for key in keys) for one in report["diagnostics"]}

        before, after = map(findings, sys.argv[1:])
        failing = "error" if any(one[0] == "error" for one in after) else "warning"
        if new := [one for one in after - before if one[0] == failing]:
            sys.exit(f"::error::kbuild check: {len(new)} of these findings came with this change")
        print("::notice::kbuild check: the base has all of these findings too")
        END
    - name: Audit the binaries
      if: ${{ !cancelled() && inputs.audit != '' }}
      shell: bash
      env:
        NEW: ${{ inputs.audit }}
        OLD: ${{ inputs.audit-against }}
        OPTIONS: ${{ inputs.audit-options }}
      run: |
        read -ra arguments <<< "${OPTIONS//$'\n'/ }"
        for path in $OLD; do arguments+=(--strict --against "$path"); done
        for path in $NEW; do arguments=("$path" "${arguments[@]}"); done
        "$RUNNER_TEMP/kbuild/bin/kbuild" audit "${arguments[@]}" --format markdown | tee -a "$GITHUB_STEP_SUMMARY"
    # A repository has 10 GB for caches, so each branch keeps one, and pull requests only read their base's.
    - id: save
      if: always() && inputs.verify == 'true' && github.event_name == 'push' && !startsWith(github.ref, 'refs/tags/')
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/kbuild-cache
        key: ${{ inputs.cache-name }}/${{ runner.os }}/${{ github.run_id }}-${{ github.run_attempt }}
    - name: Delete the previous cache
      if: always() && steps.save.outcome == 'success' && steps.restore.outputs.cache-matched-key != ''
      shell: bash
      env:
        GH_TOKEN: ${{ inputs.token }}
        KEY: ${{ steps.restore.outputs.cache-matched-key }}
      run: |
        # On a branch's first run, the cache that was restored is the default branch's, which stays.
        ids=$(gh cache list --ref "$GITHUB_REF" --key "$KEY" --json id --jq '.[].id') &&
          xargs -r -n 1 gh cache delete <<< "$ids" ||
          echo "::warning::the previous cache was not deleted; give the job actions: write"
