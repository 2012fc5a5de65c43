module libddp/ddp

go 1.24
