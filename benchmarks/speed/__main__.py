"""Times seamkit beside its peers, with the default policy and the audit log on."""

import argparse
import asyncio
import os
import time

from benchmarks.speed import regression, report
from benchmarks.speed.runner import run_benchmarks


def parse_options():
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help="such as docker, ssh/read or '*/grep'; default: all"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--write", action="store_true", help="update the performance page")
    mode.add_argument(
        "--against",
        metavar="PYTHON",
        help="compare with the seamkit that this interpreter imports, instead of with the peers",
    )
    options = parser.parse_args()
    if options.write and options.rows:
        parser.error("--write needs a full run, so name no rows")
    return options


def compare_with_peers(patterns, write_page):
    results, start_time, load_average = [], time.monotonic(), os.getloadavg()[0]

    def record_result(result):
        print(f"{time.monotonic() - start_time:3.0f} s ", report.format_result(result), flush=True)
        results.append(result)

    asyncio.run(run_benchmarks(patterns, record_result))
    if not results:
        raise SystemExit("No row has such a name. docs/reference/performance.md lists them.")
    if write_page:
        report.write_page(results, load_average)


def main():
    options = parse_options()
    if options.against:
        regression.compare_versions(options.against, options.rows)
    else:
        compare_with_peers(options.rows, options.write)


main()
