# A clang with libFuzzer and the sanitizers' runtimes. Sourced by setup.sh.

links_fuzzer() {
    mkdir -p "$tools"
    echo 'int LLVMFuzzerTestOneInput(const char *data, unsigned long size) { return 0; }' |
        clang -fsanitize=fuzzer,address,undefined -x c - -o "$tools/fuzzer-probe" 2>/dev/null
}

need_fuzzer() {
    links_fuzzer && return
    get_packages "clang with libFuzzer" 'clang|llvm' clang libclang-rt-dev
    expose clang
    links_fuzzer || fail "clang cannot link a fuzzer. Install its compiler-rt."
}
