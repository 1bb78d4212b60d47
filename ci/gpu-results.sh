# shellcheck shell=bash disable=SC2154 # ci/gpu sets root, out, stage and stages
# How ci/gpu keeps its progress, and writes its files from that. The folder `progress` has:
#   results      a line for each test or benchmark that has ended: name, outcome and seconds, with tabs between
#   STAGE.plan   the names that a stage is to run; two stages may share one, which then runs once
#   bench/       the JSON of each benchmark

# open_progress FOLDER SUBJECT keeps what is there only if it is unfinished work on the same program and GPUs.
open_progress() {
  progress=$1
  [[ $(cat "$progress/subject" 2>/dev/null) == "$2" ]] || rm -rf "$progress"
  mkdir -p "$progress/bench" || fail "cannot write to $progress"
  echo "$2" >"$progress/subject"
  touch "$progress/results"
  write_benchmarks
  write_results
}

plan() {
  printf '%s\n' "$@" >>"$progress/$stage.plan"
  write_results
}

# pending NAME... prints those that have no result.
pending() { printf '%s\n' "$@" | grep -vxFf <(cut -f1 "$progress/results") || true; }

# add_result NAME OUTCOME SECONDS
add_result() {
  printf '%s\t%s\t%s\n' "$@" >>"$progress/results"
  plan "$1"
}

# Passes ctest's output on, and takes each result from it as it comes.
add_ctest_results() {
  local line outcome
  while IFS= read -r line; do
    echo "$line"
    [[ $line =~ ^\ *[0-9]+/[0-9]+\ +Test\ +#[0-9]+:\ ([^ ]+)\ \.*(.*[^ ])\ +([0-9.]+)\ sec$ ]] || continue
    case ${BASH_REMATCH[2]} in
      *' Passed') outcome=passed ;;
      *'***Skipped') outcome=skipped ;;
      *) outcome=failed ;;
    esac
    add_result "${BASH_REMATCH[1]}" $outcome "${BASH_REMATCH[3]}"
  done
}

# add_benchmark FILE, if the benchmark got as far as writing it.
add_benchmark() {
  [[ ! -e $1 ]] || mv "$1" "$progress/bench/$(printf %04d "$(wc -l <"$progress/results")").json"
  write_benchmarks
}

write_benchmarks() {
  compgen -G "$progress/bench/*.json" >/dev/null || return 0
  cmake -D folder="$progress/bench" -D joined="$out/bench.json" -P "$root/cmake/join_results.cmake"
  # The history in `out` may hold other runs too.
  [[ -e $progress/history.csv ]] || return 0
  touch "$out/history.csv"
  awk '!seen[$0]++' "$out/history.csv" "$progress/history.csv" | write_whole "$out/history.csv"
}

write_whole() { cat >"$1.partial" && mv "$1.partial" "$1"; }

# rows_of STAGE prints the results of all that it is to run, with the outcome `unfinished` where there is none.
rows_of() {
  [[ -e $progress/$1.plan ]] || { printf '%s\tunfinished\t0\n' "the stage $1" && return; }
  awk -F'\t' 'FILENAME == ARGV[1] { row[$1] = $0; next }
              !seen[$1]++ { print $1 in row ? row[$1] : $1 "\tunfinished\t0" }' "$progress/results" "$progress/$1.plan"
}

as_junit() {
  sed 's/&/\&amp;/g; s/</\&lt;/g; s/"/\&quot;/g' | awk -F'\t' -v stage="$1" '
    BEGIN { mark["failed"] = "<failure message=\"see log.txt\"/>"; mark["skipped"] = "<skipped/>"
            mark["unfinished"] = "<error message=\"it has not run yet\"/>" }
    { count[$2]++; cases = cases sprintf("  <testcase name=\"%s\" time=\"%s\">%s</testcase>\n", $1, $3, mark[$2]) }
    END { printf "<testsuite name=\"%s\" tests=\"%d\" failures=\"%d\" errors=\"%d\" skipped=\"%d\">\n%s</testsuite>\n",
                 stage, NR, count["failed"], count["unfinished"], count["skipped"], cases }'
}

as_summary() {
  awk -F'\t' -v stage="$1" '
    { count[$2]++; seconds += $3 }
    $2 == "failed" { failed = failed "  failed: " $1 "\n" }
    END { printf "%s: %d passed, %d failed, %d skipped%s, in %.0f s of work\n%s", stage, count["passed"], count["failed"],
                 count["skipped"], count["unfinished"] ? ", unfinished" : "", seconds, failed }'
}

write_results() {
  local each
  for each in "${stages[@]}"; do
    case $each in
      build) echo "build: passed" && continue ;;
      founding | cases | faults | recorder | cpu) rows_of "$each" | as_junit "$each" | write_whole "$out/$each.xml" ;;
    esac
    rows_of "$each" | as_summary "$each"
  done | write_whole "$out/summary.txt"
}

# Prints the summary, and exits. Once its stages are finished, the same call starts afresh.
conclude() {
  write_results
  cat "$out/summary.txt"
  if grep -q ', unfinished' "$out/summary.txt"; then
    say "unfinished; call again to go on"
    if grep -q '^  failed: ' "$out/summary.txt"; then exit 1; else exit 3; fi
  fi
  rm "$progress/subject"
  if grep -q '^  failed: ' "$out/summary.txt"; then exit 1; else exit 0; fi
}
