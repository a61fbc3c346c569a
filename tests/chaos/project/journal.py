"""Files to which several processes append, and which outlive them all."""

import json


def append(path, record):
    # A kill can cut a write short. The leading newline keeps such a stump away from the next record.
    with path.open("ab", buffering=0) as file:
        file.write(f"\n{json.dumps(record)};".encode())


def read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line[:-1]) for line in lines if line.endswith(";")]
