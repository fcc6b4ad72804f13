"""Plants one defect at a time in a copy of the source, and fails unless the simulator reports it as what it is."""

import atexit
import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COPY = ROOT / "build" / "defects"

# The file, its sound text, the defect, and what the simulator must say.
DEFECTS = [
    (
        "transfer/read.rs",
        "|expected| crc.check(expected))?",
        "|_| Ok::<(), Error>(()))?",
        "wrong bytes were called OK",
    ),
    (
        "chunks/objects/size_cache.rs",
        "if known == fact { fact } else { Knowledge::Unknown }",
        "fact",
        "an acknowledged write was lost",
    ),
    (
        "memory/buffer.rs",
        "self.leased.scatter(advance(&mut self.left, frame.len())?, &frame, crc);",
        """let offset = advance(&mut self.left, frame.len())?;
        self.leased.scatter(offset, &frame, crc);
        let first = self.leased.spans.within(offset..offset + 1).next().unwrap().address;
        tokio::spawn(async move {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            unsafe { *(first as *mut u8) = frame.into_bytes()[0] };
        });""",
        "memory was written after completion",
    ),
    ("kv/write.rs", "self.local_claims.revoke(&names).await;", "", "an acknowledged write was lost"),
    ("transfer/rename.rs", "Some(&meta.version)", "None", "a write was lost to a rename"),
    ("runtime/semaphore.rs", "self.take_back(state, &unwanted);", "", "never completed|budget was not returned"),
]

# A number of requests, since a slow machine would not reach the same seeds in the default time.
env = os.environ | {"CARGO_TARGET_DIR": str(ROOT / "target"), "FERRY_SIM_REQUESTS": "300000"}
# Cargo would take the copy's last build for the real source's, defect and all.
atexit.register(subprocess.run, ["cargo", "clean", "--package", "ferry"], cwd=ROOT, env=env, check=True)

for name, sound, defect, complaint in DEFECTS:
    shutil.rmtree(COPY, ignore_errors=True)
    ignored = shutil.ignore_patterns(".git", ".tools", "build", "target")
    shutil.copytree(ROOT, COPY, ignore=ignored, copy_function=shutil.copy)
    path = COPY / "src" / name
    assert path.read_text().count(sound) == 1, f"{name} no longer has the text to replace"
    path.write_text(path.read_text().replace(sound, defect))
    command = ["cargo", "test", "--locked", "--lib", "keep_their_promises"]
    done = subprocess.run(command, cwd=COPY, env=env, capture_output=True, text=True)
    seed = re.search(r"SEED=(\d+)", done.stdout)
    assert seed and re.search(complaint, done.stdout), f"the defect in {name} was missed:\n{done.stdout}{done.stderr}"
    print(f"{name}: caught by seed {seed[1]}: {re.search(complaint, done.stdout)[0]}", flush=True)
