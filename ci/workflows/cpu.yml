# The pull-request gate on a hosted runner. Copy it to .github/workflows.
name: cpu
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - uses: actions/cache@v4
        with:
          path: ~/.cache/lockstep
          key: lockstep-${{ hashFiles('ci/environment.sh', 'ci/lint') }}
      - run: sudo apt-get update && sudo apt-get install -y dataset-fashion-mnist
      - run: ci/lint
      - run: ci/test --output-junit "$PWD/tests.xml"
      - run: ci/test-package
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: cpu-results
          path: tests.xml
