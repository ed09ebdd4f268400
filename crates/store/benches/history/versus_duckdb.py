"""Puts the same questions to `podwire flows` and to DuckDB, and compares their answers and their CPU time.

Usage: versus_duckdb.py PODWIRE HISTORY

DuckDB gets the same records as one zstd Parquet file of its own making, with typed columns. Its time is that of the
query alone, in a process that is already running. podwire's is that of the whole command. Each is the least of three.
"""

import csv
import io
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import duckdb

ENDS = ["local", "remote", "outside", "backend", "origin"]
SUMS = "sum(tx_bytes), sum(rx_bytes), sum(tx_packets), sum(rx_packets), count(*)"
ALL_TIME = ["--since", "2020-01-01T00:00Z", "--until", "2100-01-01T00:00Z"]
POD = "owner_namespace, owner_name"
SERVER_PORT = "CASE direction WHEN 'in' THEN local_port ELSE coalesce(backend_port, remote_port) END"
HOST = "api-7.service.example.com"


class Question(NamedTuple):
    flags: str
    where: str = "true"
    # Without it, the records are listed.
    group_by: str = ""


def any_end(test: str) -> str:
    return " OR ".join(test.format(end) for end in ENDS)


TUNED = [
    Question("--group-by pod", group_by=POD),
    Question("--group-by dns", group_by="dns"),
    Question("--group-by namespace,time:5m", group_by="owner_namespace, epoch_ms(start) // 300000"),
    Question(f"--fqdn {HOST} --group-by pod", f"dns = '{HOST}'", POD),
    Question("--ip 198.18.3.17", any_end("{}_ip = '198.18.3.17'")),
    Question(
        "--outcome refused --direction out --group-by pod,dns",
        "outcome = 'refused' AND direction = 'out'",
        f"{POD}, dns",
    ),
]
OTHERS = [
    Question("--group-by port,outcome", group_by=f"{SERVER_PORT}, outcome"),
    Question("--group-by pod,peer-pod", group_by=f"{POD}, peer_namespace, peer_name"),
    Question("-n team-5 --group-by process,local-ip", "'team-5' IN (owner_namespace, peer_namespace)",
             "owner_process, local_ip"),
    Question("--port 30000-30009 --group-by workload,proto", any_end("{}_port BETWEEN 30000 AND 30009"),
             "owner_namespace, owner_workload, proto"),
    Question("--fqdn api-1*.example.com --group-by remote-ip", "dns LIKE 'api-1%.example.com'", "remote_ip"),
    Question("--pod team-3/app-33 --outcome refused",
             "outcome = 'refused' AND (owner_namespace = 'team-3' AND owner_name LIKE 'app-33%'"
             " OR peer_namespace = 'team-3' AND peer_name LIKE 'app-33%')"),
    Question("--group-by direction,time:1h", group_by="direction, epoch_ms(start) // 3600000"),
    Question("--to-port 443 --group-by pod --distinct peers", "direction = 'out' AND remote_port = 443", POD),
]  # fmt: skip


def flows(podwire: str, history: str, flags: str) -> list[str]:
    return [podwire, "flows", "--data-dir", history, *ALL_TIME, "-o", "csv", *flags.split()]


def make_parquet(podwire: str, history: str, path: Path) -> None:
    listing = path.with_suffix(".csv")
    with listing.open("wb") as out:
        subprocess.run(flows(podwire, history, ""), stdout=out, stderr=subprocess.DEVNULL, check=True)
    ends = ", ".join(
        f"nullif(split_part({end}, ':', 1), '') AS {end}_ip, try_cast(split_part({end}, ':', 2) AS USMALLINT) AS {end}_port"
        for end in ENDS
    )
    types = ", ".join(f"'{name}': 'VARCHAR'" for name in ["id", *ENDS])
    duckdb.execute(
        f"""COPY (SELECT ('0x' || id)::UBIGINT AS id, * EXCLUDE (id, {", ".join(ENDS)}), {ends}
                  FROM read_csv($listing, types = {{{types}}})) TO '{path}' (COMPRESSION zstd)""",
        {"listing": str(listing)},
    )
    listing.unlink()


def ask_podwire(command: list[str]) -> tuple[float, tuple[int, int]]:
    """The CPU time, and the connections and the bytes in the answer."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout
        rows = list(csv.DictReader(io.TextIOWrapper(child.stdout)))
        _, status, usage = os.wait4(child.pid, 0)
    if status != 0:
        sys.exit(f"{' '.join(command)} failed")
    connections = sum(int(row.get("connections", 1)) for row in rows)
    return usage.ru_utime + usage.ru_stime, (connections, sum(int(row["tx_bytes"]) + int(row["rx_bytes"]) for row in rows))


def ask_duckdb(path: Path, question: Question) -> tuple[float, tuple[int, int]]:
    rows = f"FROM '{path}' WHERE ({question.where})"
    distinct = ", count(DISTINCT remote_ip)" if "--distinct" in question.flags else ""
    with duckdb.connect() as db:
        began = time.process_time()
        if question.group_by:
            db.execute(f"CREATE TEMP TABLE answer AS SELECT {question.group_by}, {SUMS}{distinct} {rows} GROUP BY ALL")
        else:
            db.execute(f"CREATE TEMP TABLE answer AS SELECT * {rows}")
        spent = time.process_time() - began
        # Traffic inside a pod counts in no total. DuckDB is not charged for that rule.
        rows += " AND owner_uid IS DISTINCT FROM peer_uid" if question.group_by else ""
        [(connections, sent)] = db.execute(f"SELECT count(*), coalesce(sum(tx_bytes + rx_bytes), 0) {rows}").fetchall()
    return spent, (connections, sent)


def compare(podwire: str, history: str, parquet: Path, questions: list[Question]) -> list[float]:
    ratios = []
    for question in questions:
        ours, answer = min(ask_podwire(flows(podwire, history, question.flags)) for _ in range(3))
        theirs, expected = min(ask_duckdb(parquet, question) for _ in range(3))
        if answer != expected:
            sys.exit(f"{question.flags}: podwire has {answer} connections and bytes, and DuckDB {expected}")
        ratios.append(ours / theirs)
        print(f"  {question.flags:58} {ours:8.3f} {theirs:8.3f} {ours / theirs:6.2f}", flush=True)
    return ratios


def main(podwire: str, history: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        parquet = Path(scratch, "records.parquet")
        print("listing every record for DuckDB", file=sys.stderr)
        make_parquet(podwire, history, parquet)
        ours, theirs = sum(file.stat().st_size for file in Path(history).iterdir()), parquet.stat().st_size
        print(f"\nbeside DuckDB {duckdb.__version__}")
        print(f"  on disk: {ours / 1e6:.0f} MB against {theirs / 1e6:.0f} MB, or {ours / theirs:.2f} of its size")
        print(f"  {'CPU seconds':58} {'podwire':>8} {'DuckDB':>8} {'ratio':>6}")
        ratios = compare(podwire, history, parquet, TUNED + OTHERS)
    mean = math.exp(sum(map(math.log, ratios)) / len(ratios))
    print(f"  geometric mean {mean:.2f}, and at worst {max(ratios):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
