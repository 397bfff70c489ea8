"""Run the command in the arguments, and print its exit status, seconds and peak memory in bytes.

The peak memory of a process includes the memory that its parent had at the fork. The benchmark
process is large, so `harness.measure_process` starts each command through this small script.
"""

import os
import subprocess
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    # macOS reports the peak memory in bytes, and Linux in units of 1,024 bytes.
    peak_bytes = usage.ru_maxrss if sys.platform == "darwin" else usage.ru_maxrss * 1024
    print(os.waitstatus_to_exitcode(wait_status), seconds, peak_bytes)
