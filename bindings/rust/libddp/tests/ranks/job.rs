//! Runs a test's body in several copies of this program.

use std::fmt::Debug;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use libddp::{Communicator, CommunicatorBuilder, ErrorKind, Result, Store};

const SIGKILL: i32 = 9;

/// Defines tests whose bodies run on this many ranks, with the world as their argument.
macro_rules! on_ranks {
    ($($size:literal, fn $name:ident($world:ident) $body:block)*) => {$(
        #[test]
        fn $name() {
            crate::job::run(concat!(module_path!(), "::", stringify!($name)), $size, &[], |$world| {
                $body;
                Ok(())
            });
        }
    )*};
}

struct Folder(PathBuf);

impl Store for Folder {
    fn set(&mut self, key: &str, value: &[u8]) -> io::Result<()> {
        let draft = self.0.join(process::id().to_string());
        fs::write(&draft, value)?;
        fs::rename(draft, self.0.join(key.replace('/', "_")))
    }

    fn get(&mut self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Ok(fs::read(self.0.join(key.replace('/', "_"))).ok())
    }
}

fn variable(name: &str) -> Option<usize> {
    env::var(name).ok()?.parse().ok()
}

/// Where a rank notes that its test has run to the end.
fn mark(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("ended-{rank}"))
}

pub fn folder() -> PathBuf {
    env::var_os("TEST_FOLDER").unwrap().into()
}

/// Collective: another communicator of all ranks.
pub fn join(
    name: &str,
    set: fn(CommunicatorBuilder) -> CommunicatorBuilder,
) -> Result<Communicator> {
    let mut store = Folder(folder().join(name));
    fs::create_dir_all(&store.0).unwrap();
    let (rank, size) = (variable("TEST_RANK").unwrap(), variable("TEST_SIZE").unwrap());
    set(Communicator::builder())
        .rank(rank, size)
        .store(&mut store)
        .timeout(Duration::from_secs(120))
        .join()
}

pub fn run(
    path: &str,
    size: usize,
    settings: &[(&str, &str)],
    body: fn(Communicator) -> Result<()>,
) {
    if let Some(rank) = variable("TEST_RANK") {
        join("world", |options| options).and_then(body).unwrap();
        return fs::write(mark(&folder(), rank), "passed").unwrap();
    }
    let test = path.split_once("::").unwrap().1;
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(test.replace("::", "-"));
    _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    let log = |rank| folder.join(format!("log-{rank}"));
    let start = |rank: usize| {
        let log = fs::File::create(log(rank)).unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([test, "--exact", "--include-ignored", "--nocapture"]);
        command.env("TEST_RANK", rank.to_string()).env("TEST_SIZE", size.to_string());
        command.env("TEST_FOLDER", &folder).env("NCCL_DOUBLE_FOLDER", &folder);
        command.env("CUDA_DOUBLE_DEVICES", format!("gpu{rank}")).envs(settings.iter().copied());
        command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()
    };
    let ranks: Vec<_> = (0..size).map(start).collect();
    let deadline = Instant::now() + Duration::from_secs(240);
    let mut report = String::new();
    for (rank, mut child) in ranks.into_iter().enumerate() {
        while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
        }
        child.kill().unwrap();
        let status = child.wait().unwrap();
        let has_passed = match fs::read_to_string(mark(&folder, rank)).as_deref() {
            Ok("passed") => status.success(),
            Ok("killed") => status.signal() == Some(SIGKILL),
            _ => false,
        };
        if !has_passed {
            let output = fs::read_to_string(log(rank)).unwrap();
            report += &format!("\nrank {rank}, {status}:\n{output}");
        }
    }
    assert!(report.is_empty(), "{report}");
    fs::remove_dir_all(folder).unwrap();
}

/// Ends this rank as `kill -9` does.
pub fn die() -> ! {
    unsafe extern "C" {
        safe fn raise(signal: i32) -> i32;
    }
    fs::write(mark(&folder(), variable("TEST_RANK").unwrap()), "killed").unwrap();
    raise(SIGKILL);
    unreachable!()
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, part: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(part), "{error:?}");
}
