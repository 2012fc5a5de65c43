//! Holds `src/lib.rs` to the header. Each side is restated in the other's language, and that
//! language's compiler judges it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const HEADER: &str = include_str!("../../../../include/ddp_abi.h");
const DECLARATIONS: &str = include_str!("../src/lib.rs");

fn scratch(name: &str, text: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&path, text).unwrap();
    path
}

fn run(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn compile_c(name: &str, code: &str) -> Result<PathBuf, String> {
    let source = scratch(&format!("{name}.c"), &format!("{HEADER}#include <stdio.h>\n{code}"));
    let program = source.with_extension("");
    run(Command::new("cc").args(["-Werror", "-o"]).arg(&program).arg(&source))?;
    Ok(program)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

fn header_code() -> String {
    HEADER.split("/*").map(|part| part.split_once("*/").map_or(part, |(_, code)| code)).collect()
}

fn field_names(body: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for field in body.split(';') {
        match field.split_once("(*") {
            Some((_, function)) => names.extend(words(function).next()),
            None => names
                .extend(field.split(',').filter_map(|each| words(each.split('[').next()?).last())),
        }
    }
    names
}

/// Has C print each name, constant, size and offset of the header as an assertion in Rust.
fn check_values(name: &str, declarations: &str) -> Result<String, String> {
    let code = header_code();
    let mut program = String::from("int main(void) {\n");
    let mut compare = |rust: &str, c: &str| {
        program += &format!("printf(\"const _: () = assert!({rust} == %ld);\\n\", (long)({c}));\n");
    };
    for constant in words(&code).filter(|word| word.starts_with("DDP_") && *word != "DDP_ABI_H") {
        compare(constant, constant);
    }
    for definition in code.split("typedef struct ").skip(1) {
        let name = words(definition).next().unwrap();
        let Some(rest) = definition[name.len()..].strip_prefix(" {") else { continue };
        compare(&format!("size_of::<{name}>()"), &format!("sizeof({name})"));
        compare(&format!("align_of::<{name}>()"), &format!("_Alignof({name})"));
        for field in field_names(rest.split_once('}').unwrap().0) {
            let place = format!("({name}, {field})");
            compare(&format!("core::mem::offset_of!{place}"), &format!("offsetof{place}"));
        }
    }
    let mut checks = run(&mut Command::new(compile_c(name, &(program + "}"))?))?;
    for item in words(&code).filter(|word| word.starts_with("ddp_")) {
        checks += &format!("const _: () = {{ use crate::{item} as _; }};\n");
    }
    let source = scratch(&format!("{name}.rs"), &format!("{declarations}{checks}"));
    run(Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--crate-type=lib", "--emit=metadata", "-Awarnings", "--out-dir"])
        .args([source.parent().unwrap(), &source]))
}

/// Splits at the commas outside brackets, and gives each part's name and type.
fn typed_names(list: &str) -> Vec<(&str, &str)> {
    let (mut depth, mut last) = (0, ' ');
    let parts = list.split(|c| {
        depth += i32::from("(<".contains(c)) - i32::from(")>".contains(c) && last != '-');
        last = c;
        c == ',' && depth == 0
    });
    parts.filter_map(|part| part.split_once(':')).collect()
}

fn c_type(rust: &str) -> String {
    let rust = rust.trim().trim_end_matches(',');
    if let Some(target) = rust.strip_prefix("*const ") {
        format!("{} const *", c_type(target))
    } else if let Some(target) = rust.strip_prefix("*mut ") {
        format!("{} *", c_type(target))
    } else if let Some((element, length)) = rust.strip_prefix('[').and_then(|x| x.split_once(';')) {
        format!("__typeof__({}[{length})", c_type(element))
    } else if let Some(function) = rust.strip_prefix("Option<") {
        format!("{} *", c_function(function.strip_suffix('>').unwrap()))
    } else {
        let name = match rust {
            "i32" => "int32_t",
            "i64" => "int64_t",
            "u64" => "uint64_t",
            "u32" => "uint32_t",
            "usize" => "size_t",
            "f32" => "float",
            "f64" => "double",
            "c_char" => "char",
            "c_void" | "" => "void",
            other => other,
        };
        name.into()
    }
}

fn c_function(rust: &str) -> String {
    let (list, result) = rust.split_once('(').unwrap().1.split_once(')').unwrap();
    let types: Vec<_> = typed_names(list).iter().map(|(_, rust)| c_type(rust)).collect();
    let list = if types.is_empty() { "void".into() } else { types.join(", ") };
    format!("__typeof__({}({list}))", c_type(result.trim().trim_start_matches("->")))
}

/// Has C compare the type of each function, alias and field with the header's.
fn check_types(name: &str, declarations: &str) -> Result<PathBuf, String> {
    let mut program = String::from("int main(void) {}\n");
    let mut compare = |c: &str, restated: String| {
        program += &format!(
            "_Static_assert(__builtin_types_compatible_p(__typeof__({c}), {restated}), \"{c}\");\n"
        );
    };
    let items = |start| declarations.split(start).skip(1);
    for function in items("pub fn ").map(|rest| rest.split_once(';').unwrap().0) {
        compare(words(function).next().unwrap(), c_function(function));
    }
    for alias in items("pub type ").map(|rest| rest.split_once(';').unwrap().0) {
        let (name, rust) = alias.split_once('=').unwrap();
        compare(name, c_type(rust));
    }
    for definition in items("pub struct ") {
        let name = words(definition).next().unwrap();
        let Some(rest) = definition[name.len()..].strip_prefix(" {") else { continue };
        for (field, rust) in typed_names(rest.split_once('}').unwrap().0) {
            compare(&format!("(({name} *)0)->{}", words(field).last().unwrap()), c_type(rust));
        }
    }
    compile_c(name, &program)
}

#[test]
fn every_name_constant_size_and_offset_is_the_headers() {
    check_values("values", DECLARATIONS).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn every_function_and_field_has_the_headers_type() {
    check_types("types", DECLARATIONS).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn the_checks_notice_differences() {
    let spoiled = DECLARATIONS
        .replace("DDP_AVG: ddp_op = 2", "DDP_AVG: ddp_op = 3")
        .replace("fn ddp_barrier(", "fn ddp_fence(")
        .replace("pub hysteresis: i32", "pub hysteresis: i64")
        .replace("timeout_seconds: f64) ->", "timeout_seconds: f32) ->");
    let errors = check_values("spoiled_values", &spoiled).unwrap_err();
    for culprit in ["DDP_AVG", "ddp_barrier", "is_static"] {
        assert!(errors.contains(culprit), "{culprit}: {errors}");
    }
    let errors = check_types("spoiled_types", &spoiled).unwrap_err();
    for culprit in ["ddp_fence", "hysteresis", "ddp_work_wait"] {
        assert!(errors.contains(culprit), "{culprit}: {errors}");
    }
}

#[test]
fn the_crates_have_the_headers_version() {
    use libddp_sys::{DDP_VERSION_MAJOR, DDP_VERSION_MINOR, DDP_VERSION_PATCH};
    let version = format!("{DDP_VERSION_MAJOR}.{DDP_VERSION_MINOR}.{DDP_VERSION_PATCH}");
    assert_eq!(env!("CARGO_PKG_VERSION"), version);
}
