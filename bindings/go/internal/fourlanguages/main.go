// The Go rank of the job that tests/languages/check.py describes.
package main

import (
	"context"
	"fmt"
	"log"
	"math"

	"libddp/ddp"
)

const samples, inputs, hidden, steps = 50, 3, 8, 200

var (
	names  = [4]string{"hidden.weight", "hidden.bias", "output.weight", "output.bias"}
	counts = [4]int{hidden * inputs, hidden, hidden, 1}
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func noise(k int) float64 { return float64((k*k*31+k*17+7)%101-50) / 64 }

// learn adds a sample's gradient, and returns its loss.
func learn(sample int, parameters, gradients [4][]float64) float64 {
	var x [inputs]float64
	for i := range x {
		x[i] = noise(1000 + inputs*sample + i)
	}
	var h [hidden]float64
	output := parameters[3][0]
	for j := range h {
		sum := parameters[1][j]
		for i := range x {
			sum += parameters[0][j*inputs+i] * x[i]
		}
		h[j] = max(0, sum)
		output += parameters[2][j] * h[j]
	}
	miss := output - (x[0]*x[1] + x[2])
	gradients[3][0] += miss
	for j := range h {
		gradients[2][j] += miss * h[j]
		if h[j] > 0 {
			gradients[1][j] += miss * parameters[2][j]
			for i := range x {
				gradients[0][j*inputs+i] += miss * parameters[2][j] * x[i]
			}
		}
	}
	return miss * miss / 2
}

func main() {
	ctx := context.Background()
	comm := must(ddp.Join(ctx, nil))
	defer comm.Close()
	buckets := must(ddp.NewBuckets(comm, &ddp.BucketOptions{BucketBytes: 128}))
	defer buckets.Close()
	rank, size := comm.Rank(), comm.Size()

	var parameters, gradients [4][]float64
	for t, count := range counts {
		parameters[t] = make([]float64, count)
		for e := 0; rank == 0 && e < count; e++ {
			parameters[t][e] = noise(100*t + e)
		}
		check(comm.Run(ctx, ddp.Broadcast(parameters[t], 0)))
		must(buckets.Declare(names[t], count, ddp.Float64))
	}
	check(buckets.Commit(ctx))
	for t := range gradients {
		gradients[t] = must(ddp.Gradient[float64](buckets, t))
	}

	var losses []float64
	for range steps {
		check(buckets.Begin(float64((samples-rank+size-1)/size), 1, 1))
		for _, gradient := range gradients {
			clear(gradient)
		}
		loss := []float64{0}
		for sample := rank; sample < samples; sample += size {
			loss[0] += learn(sample, parameters, gradients)
		}
		for t := len(gradients) - 1; t >= 0; t-- {
			check(buckets.Ready(t))
		}
		check(buckets.Finish(ctx))
		for t, gradient := range gradients {
			for e, slope := range gradient {
				parameters[t][e] -= 0.25 * slope
			}
		}
		check(comm.Run(ctx, ddp.Allreduce(loss, loss, ddp.Sum)))
		losses = append(losses, loss[0]/samples)
	}

	line := fmt.Sprint("go ", rank)
	for _, values := range append([][]float64{{losses[0], losses[steps-1]}}, parameters[:]...) {
		for _, value := range values {
			line += fmt.Sprintf(" %016x", math.Float64bits(value))
		}
	}
	fmt.Println(line)
}
