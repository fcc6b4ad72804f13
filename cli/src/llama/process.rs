//! The server's process. It gets this one's signals, and neither outlives the other.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{self, Pid, Signal};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;
use tokio::task::JoinHandle;

use super::scratch::Scratch;
use super::settings::Settings;
use crate::error::{Result, at};

const POLL: Duration = Duration::from_millis(5);

pub struct Process {
    child: Child,
    signals: Signals,
    /// A second signal asks for no more waiting.
    stop_requests: u32,
}

impl Process {
    /// Call it on the main thread: the kernel kills the child when the thread that started it ends.
    pub fn start(settings: &Settings, scratch: &Scratch) -> Result<Self> {
        let signals = Signals::new([SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
        if !is_under_nohup()? {
            signals.add_signal(SIGHUP)?;
        }
        let (program, parent) = (Path::new(&settings.command[0]), process::getpid());
        let mut command = Command::new(program);
        command.args(&settings.command[1..]).arg("--host").arg(scratch.socket());
        // The server's own cache would change what the slots hold.
        command.args(["--cache-ram", "0", "--slot-save-path"]).arg(scratch.folder());
        // In a group of its own, Ctrl-C reaches it only after its slots are saved.
        command.env_remove("LLAMA_ARG_HOST").stdin(Stdio::null()).process_group(0);
        let die_with_parent = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() == Some(parent) { Ok(()) } else { Err(std::io::ErrorKind::Interrupted.into()) }
        };
        // SAFETY: it makes only system calls.
        let child = at(program, unsafe { command.pre_exec(die_with_parent) }.spawn())?;
        Ok(Self { child, signals, stop_requests: 0 })
    }

    /// Gives the exit code as a shell would. The first signal to stop is passed on once the task of `save` has ended.
    pub fn wait(&mut self, save: impl Fn() -> JoinHandle<()>) -> Result<i32> {
        loop {
            if let Some(status) = self.child.try_wait()? {
                // For the children of a script that was given as the server.
                self.send(Signal::KILL.as_raw());
                return Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or_default()));
            }
            for signal in self.signals.wait().filter(|signal| *signal != SIGCHLD) {
                self.stop_requests += u32::from(asks_to_stop(signal));
                if asks_to_stop(signal) && self.stop_requests == 1 {
                    let saving = save();
                    self.linger(Duration::MAX, || saving.is_finished());
                }
                self.send(signal);
            }
        }
    }

    /// Whether `is_done` came true within the limit, and before a second signal.
    pub fn linger(&mut self, limit: Duration, is_done: impl Fn() -> bool) -> bool {
        let start = Instant::now();
        while !is_done() && self.stop_requests < 2 && start.elapsed() < limit {
            std::thread::sleep(POLL);
            self.stop_requests += self.signals.pending().filter(|signal| asks_to_stop(*signal)).count() as u32;
        }
        is_done()
    }

    fn send(&self, signal: i32) {
        if let Some(signal) = Signal::from_named_raw(signal) {
            let _ = process::kill_process_group(Pid::from_child(&self.child), signal);
        }
    }
}

fn is_under_nohup() -> Result<bool> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let ignored = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    Ok(ignored.is_some_and(|mask| mask >> (SIGHUP - 1) & 1 == 1))
}

fn asks_to_stop(signal: i32) -> bool {
    matches!(signal, SIGHUP | SIGINT | SIGTERM)
}
