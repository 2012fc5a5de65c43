# For find_package(ddp). Gives the libraries ddp::ddp and ddp::static, and the command ddp::cli.
include("${CMAKE_CURRENT_LIST_DIR}/ddp-targets.cmake")
