"""Stand-ins for the programs that the files in deploy/ call."""

from pathlib import Path


def write_program(folder: Path, name: str, script: str) -> None:
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(f"#!/bin/bash\n{script}\n")
    (folder / name).chmod(0o755)


def write_kubectl(folder: Path, jobs: Path) -> None:
    """Each job is a file in `jobs`, which holds its conditions. `jobs`.log lists those created."""
    jobs.mkdir(exist_ok=True)
    script = f"""cd {jobs}
case "$*" in
  "create job $3 --from=cronjob/xdeepfm-train")
    [ ! -e $3 ] && echo $3 >>{jobs}.log && echo "${{CONDITIONS:-}}" >$3 ;;
  "get job $3 --ignore-not-found"*) [ ! -e $3 ] || echo job.batch/$3 ;;
  "get job $3 --output=jsonpath"*) cat $3 ;;
  "delete job $3 "*) rm $3 ;;
  "delete jobs "*) find . -type f ! -name "${{5#*!=}}" -delete ;;
  logs*) ;;
  *) exit 64 ;;
esac"""
    write_program(folder, "kubectl", script)
