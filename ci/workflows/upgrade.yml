# Is a new PyTorch safe for us? Copy to .github/workflows, and start it by hand with the two versions.
name: lockstep upgrade
on:
  workflow_dispatch:
    inputs:
      from:
        description: The version in use
        required: true
      to:
        description: The version to move to
        required: true
      cases:
        description: A case or a glob
        default: "*"
permissions:
  contents: read
jobs:
  upgrade:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: ./lockstep upgrade --from "$FROM" --to "$TO" "$CASES" --json upgrade.json --junit upgrade.xml
        env:
          FROM: ${{ inputs.from }}
          TO: ${{ inputs.to }}
          CASES: ${{ inputs.cases }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: upgrade
          path: upgrade.*
