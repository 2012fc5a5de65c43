// Measures what the binding adds to an allreduce of 8 bytes. Short rounds in C and in Go take
// turns, and the fastest of each counts, so that other load on the machine matters little.
package main

/*
#cgo pkg-config: ddp
#include <ddp_abi.h>

static ddp_status call_from_c(ddp_comm *comm, int calls, double *value) {
    ddp_status status = DDP_OK;
    for (int i = 0; i < calls && status == DDP_OK; i++)
        status = ddp_allreduce(comm, value, value + 1, 1, DDP_FLOAT64, DDP_SUM, NULL, NULL);
    return status;
}
*/
import "C"

import (
	"context"
	"fmt"
	"log"
	"math"
	"time"

	"libddp/ddp"
)

const rounds, calls, targetNanoseconds = 1000, 500, 300

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	background := context.Background()
	withDeadline, cancel := context.WithTimeout(background, time.Hour)
	defer cancel()
	comm, err := ddp.Join(background, nil)
	check(err)
	defer comm.Close()
	var inC *C.ddp_comm
	if C.ddp_comm_create(nil, &inC) != C.DDP_OK {
		log.Fatal("ddp_comm_create failed")
	}
	defer C.ddp_comm_destroy(inC)

	values := []float64{1, 0}
	fromGo := func(ctx context.Context) {
		for range calls {
			check(comm.Run(ctx, ddp.Allreduce(values[:1], values[1:], ddp.Sum)))
		}
	}
	names := []string{"C", "Go", "Go, with a deadline"}
	ways := []func(){
		func() {
			if C.call_from_c(inC, calls, (*C.double)(&values[0])) != C.DDP_OK {
				log.Fatal("ddp_allreduce failed")
			}
		},
		func() { fromGo(background) },
		func() { fromGo(withDeadline) },
	}
	least := []float64{math.Inf(1), math.Inf(1), math.Inf(1)}
	for range rounds {
		for i, way := range ways {
			values[1] = 0
			start := time.Now()
			way()
			least[i] = min(least[i], float64(time.Since(start))/calls)
			if values[1] != float64(comm.Size()) {
				log.Fatalf("%s got the sum %v", names[i], values[1])
			}
		}
	}
	for i := 1; comm.Rank() == 0 && i < len(ways); i++ {
		added, verdict := least[i]-least[0], "met"
		if added > targetNanoseconds {
			verdict = "**missed**"
		}
		fmt.Printf("| %s | %d | %.0f ns | %.0f ns | %.0f ns | %d ns | %s |\n",
			names[i], comm.Size(), least[0], least[i], added, targetNanoseconds, verdict)
	}
}
