name: ulpwatch
description: Verifies kernels against CPU references, and comments on the pull request.
inputs:
  suite:
    description: The TOML file of cases.
    required: true
  server:
    description: The ulpwatch server's address, by default ULPWATCH_SERVER. Without one, the suite runs in the job.
    default: ""
  token:
    description: A token of that server, with the scope `execute`. By default it is ULPWATCH_TOKEN.
    default: ""
  gate:
    description: "`any` fails the job for every failure, and `new` only for new ones, which needs a server."
    default: any
  device:
    description: The device label of cases that have none.
    default: ""
  comment:
    description: "Whether to comment on the pull request. That needs the permission `pull-requests: write`."
    default: "true"
  github-token:
    description: The token that writes the comment.
    default: ${{ github.token }}
runs:
  using: composite
  steps:
    # With the job's own packages, which a Python kernel or reference may import.
    - name: Install the client
      shell: bash
      run: |
        python3 -m venv --system-site-packages "$RUNNER_TEMP/ulpwatch"
        "$RUNNER_TEMP/ulpwatch/bin/pip" install --quiet "$GITHUB_ACTION_PATH/client"
    # Inputs arrive as variables, so that none is read as shell code.
    - name: Run the suite
      shell: bash
      env:
        SUITE: ${{ inputs.suite }}
        GATE: ${{ inputs.gate }}
        DEVICE: ${{ inputs.device }}
        COMMENT: ${{ inputs.comment }}
        SERVER: ${{ inputs.server }}
        TOKEN: ${{ inputs.token }}
        GITHUB_TOKEN: ${{ inputs.github-token }}
      run: |
        export ULPWATCH_SERVER=${SERVER:-$ULPWATCH_SERVER} ULPWATCH_TOKEN=${TOKEN:-$ULPWATCH_TOKEN}
        # A kernel that runs in the job inherits all but ULPWATCH_*.
        unset TOKEN
        options=("--gate=$GATE")
        if [[ -n $DEVICE ]]; then options+=("--device=$DEVICE"); fi
        if [[ $COMMENT == true ]]; then options+=(--comment); fi
        "$RUNNER_TEMP/ulpwatch/bin/ulpwatch" run "${options[@]}" -- "$SUITE"
