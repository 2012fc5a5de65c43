//! Links the library in `DDP_LIB_DIR`, else the one that pkg-config finds, else the bundled source.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    for name in ["DDP_LIB_DIR", "PKG_CONFIG", "PKG_CONFIG_PATH", "PKG_CONFIG_LIBDIR"] {
        println!("cargo::rerun-if-env-changed={name}");
    }
    if let Err(message) = link() {
        eprintln!("{message}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn link() -> Result<(), String> {
    if env::var("CARGO_CFG_TARGET_OS").as_deref() != Ok("linux") {
        return Err("libddp needs Linux.".into());
    }
    if let Some(folder) = env::var_os("DDP_LIB_DIR").filter(|folder| !folder.is_empty()) {
        return link_shared(Path::new(&folder), "DDP_LIB_DIR");
    }
    if !cfg!(feature = "bundled")
        && let Some(version) = ask_pkg_config("--modversion")
    {
        check_version(&version)?;
        let folder = ask_pkg_config("--variable=libdir").unwrap_or_default();
        // pkg-config escapes spaces for a shell.
        return link_shared(Path::new(&folder.replace("\\ ", " ")), "pkg-config's libdir for ddp");
    }
    link_bundled()
}

fn is_cross_build() -> bool {
    env::var_os("HOST") != env::var_os("TARGET")
}

fn ask_pkg_config(question: &str) -> Option<String> {
    let program = match env::var_os("PKG_CONFIG") {
        Some(program) => program,
        None if is_cross_build() => return None,
        None => "pkg-config".into(),
    };
    let output = Command::new(program).args([question, "ddp"]).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn check_version(found: &str) -> Result<(), String> {
    let needed = env!("CARGO_PKG_VERSION");
    let parts = |version: &str| {
        let mut numbers = version.split('.').map(|part| part.parse().unwrap_or(0_u32));
        (numbers.next(), numbers.next())
    };
    if parts(found).0 == parts(needed).0 && parts(found) >= parts(needed) {
        return Ok(());
    }
    Err(format!(
        "pkg-config finds libddp {found}, but this crate needs {needed} or a later release of that \
         major version. Install one, or turn on the feature \"bundled\"."
    ))
}

fn link_shared(folder: &Path, origin: &str) -> Result<(), String> {
    if !folder.is_absolute() || !folder.join("libddp.so").exists() {
        return Err(format!(
            "{origin} is {folder:?}, but must be the absolute path of a folder with libddp.so."
        ));
    }
    println!("cargo::rustc-link-search=native={}", folder.display());
    println!("cargo::rustc-link-lib=dylib=ddp");
    Ok(())
}

fn link_bundled() -> Result<(), String> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..");
    if !source.join("include/ddp_abi.h").exists() {
        return Err(
            "pkg-config finds no libddp, and this copy of the crate lacks the C source, as \
                    vendored ones do. Install libddp, or set DDP_LIB_DIR."
                .into(),
        );
    }
    println!("cargo::rerun-if-env-changed=CMAKE_TOOLCHAIN_FILE");
    if is_cross_build() && env::var_os("CMAKE_TOOLCHAIN_FILE").is_none() {
        return Err("To cross-compile libddp, set CMAKE_TOOLCHAIN_FILE, or DDP_LIB_DIR.".into());
    }
    for part in ["CMakeLists.txt", "cmake", "include", "src"] {
        println!("cargo::rerun-if-changed={}", source.join(part).display());
    }
    let build = PathBuf::from(env::var_os("OUT_DIR").ok_or("Run this through cargo.")?);
    let kernels = if cfg!(feature = "cuda") { "ON" } else { "OFF" };
    run(Command::new("cmake")
        .arg("-S")
        .arg(&source)
        .arg("-B")
        .arg(&build)
        .args(["-DCMAKE_BUILD_TYPE=Release", &format!("-DDDP_CUDA_KERNELS={kernels}")]))?;
    let jobs = env::var("NUM_JOBS").unwrap_or_else(|_| "1".into());
    run(Command::new("cmake").arg("--build").arg(&build).args([
        "--target",
        "ddp_static",
        "--parallel",
        &jobs,
    ]))?;
    println!("cargo::rustc-link-search=native={}", build.join("lib").display());
    println!("cargo::rustc-link-lib=static=ddp");
    Ok(())
}

fn run(cmake: &mut Command) -> Result<(), String> {
    let remedy = "The bundled libddp needs CMake 3.22, make and a C compiler. Install those, or \
                  install libddp where pkg-config finds it.";
    match cmake.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("{cmake:?} failed with {status}. {remedy}")),
        Err(error) => Err(format!("Cannot run cmake: {error}. {remedy}")),
    }
}
