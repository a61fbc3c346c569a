"""The chaos run: `python -m tests.chaos postgresql|mariadb|mysql|sqlite`.

conductor.py starts the processes of project/ and injects the faults. checker.py then judges what arrived.
"""
