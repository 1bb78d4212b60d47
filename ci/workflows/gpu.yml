# The pull-request gate on your own GPU runner. Copy it to .github/workflows. It fails if the runner has lost its GPU.
name: gpu
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true
jobs:
  test:
    # Code from forks must not run on a machine of your own.
    if: ${{ github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: [self-hosted, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      # A checkout wipes ignored files, so the build is kept outside it.
      - run: LOCKSTEP_BUILD=$HOME/.cache/lockstep/gpu-build ci/gpu --out gpu-results founding cases faults recorder
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu-results
          path: gpu-results
