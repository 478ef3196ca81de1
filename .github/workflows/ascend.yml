name: Ascend NPU

# Not on pull requests: they would run a stranger's code on a self-hosted machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: ascend-npu

jobs:
  test:
    # The runner needs the driver, CANN, and a python3 with torch and torch_npu. See docs/install.md.
    runs-on: [self-hosted, linux, ascend]
    timeout-minutes: 60
    env:
      CANN_ENV: ${{ vars.CANN_ENV || '/usr/local/Ascend/ascend-toolkit/set_env.sh' }}
    steps:
      - uses: actions/checkout@v4
      - name: Check the host, test and measure
        run: |
          # shellcheck source=/dev/null
          source "$CANN_ENV"
          scripts/first-hour --layers 12
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: ascend-reports
          path: reports/
