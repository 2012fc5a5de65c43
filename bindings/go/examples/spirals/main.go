// A small network learns to tell three spirals apart, data-parallel.
//
//	go build ./examples/spirals
//	./spirals                one process
//	ddp run -n 4 ./spirals   four ranks share each batch, and learn the same network
package main

import (
	"context"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"os/signal"
	"slices"

	"libddp/ddp"
)

const (
	inputs, hidden, classes = 2, 24, 3
	batchSize, epochs       = 32, 40
	learningRate            = 0.5
)

type point struct {
	position []float64
	label    int
}

func drawPoints(count int, seed uint64) []point {
	random := rand.New(rand.NewPCG(seed, 0))
	points := make([]point, count)
	for i := range points {
		radius := 0.2 + 1.8*random.Float64()
		angle := 2*math.Pi*float64(i%classes)/classes + 2*radius + 0.8*random.Float64()
		points[i] = point{[]float64{radius * math.Cos(angle), radius * math.Sin(angle)}, i % classes}
	}
	return points
}

// A layer has, for each output, a weight for each input and then a bias.
type layer struct {
	name            string
	inputs, outputs int
	weights         []float64
	gradient        []float64 // in libddp's bucket
}

func (l *layer) row(values []float64, output int) []float64 {
	return values[output*(l.inputs+1):][:l.inputs+1]
}

func (l *layer) forward(input []float64) []float64 {
	output := make([]float64, l.outputs)
	for o := range output {
		weights := l.row(l.weights, o)
		sum := weights[l.inputs]
		for i, value := range input {
			sum += weights[i] * value
		}
		output[o] = sum
	}
	return output
}

// backward adds to the gradient, and returns the loss's slope by the input.
func (l *layer) backward(input, slopes []float64) []float64 {
	below := make([]float64, l.inputs)
	for o, slope := range slopes {
		weights, gradient := l.row(l.weights, o), l.row(l.gradient, o)
		for i, value := range input {
			gradient[i] += slope * value
			below[i] += slope * weights[i]
		}
		gradient[l.inputs] += slope
	}
	return below
}

type network [2]*layer

func (n network) forward(p point) (activations, scores []float64) {
	activations = n[0].forward(p.position)
	for i, value := range activations {
		activations[i] = math.Tanh(value)
	}
	return activations, n[1].forward(activations)
}

// learn adds a point's gradient, and returns its cross-entropy.
func (n network) learn(p point) float64 {
	activations, scores := n.forward(p)
	total := 0.0
	for _, score := range scores {
		total += math.Exp(score)
	}
	slopes := make([]float64, classes)
	for c, score := range scores {
		slopes[c] = math.Exp(score) / total
	}
	slopes[p.label]--
	slopes = n[1].backward(activations, slopes)
	for i, value := range activations {
		slopes[i] *= 1 - value*value
	}
	n[0].backward(p.position, slopes)
	return math.Log(total) - scores[p.label]
}

// prepare gives all ranks the weights of rank 0, and each gradient a place in a bucket.
func (n network) prepare(ctx context.Context, comm *ddp.Comm, buckets *ddp.Buckets) error {
	random := rand.New(rand.NewPCG(7, uint64(comm.Rank())))
	for _, l := range n {
		l.weights = make([]float64, l.outputs*(l.inputs+1))
		for i := range l.weights {
			l.weights[i] = random.NormFloat64() * 2 / math.Sqrt(float64(l.inputs))
		}
		if err := comm.Run(ctx, ddp.Broadcast(l.weights, 0)); err != nil {
			return err
		}
		if _, err := buckets.Declare(l.name, len(l.weights), ddp.Float64); err != nil {
			return err
		}
	}
	err := buckets.Commit(ctx)
	for index := 0; err == nil && index < len(n); index++ {
		n[index].gradient, err = ddp.Gradient[float64](buckets, index)
	}
	return err
}

// step trains on this rank's share of a batch, and returns the share's summed loss.
func (n network) step(ctx context.Context, buckets *ddp.Buckets, share []point) (float64, error) {
	// The gradients are sums, so with these weights unequal shares give the whole batch's mean.
	if err := buckets.Begin(float64(len(share)), 1, 1); err != nil {
		return 0, err
	}
	for _, l := range n {
		clear(l.gradient)
	}
	loss := 0.0
	for _, p := range share {
		loss += n.learn(p)
	}
	for index := range n {
		if err := buckets.Ready(index); err != nil {
			return 0, err
		}
	}
	if err := buckets.Finish(ctx); err != nil {
		return 0, err
	}
	for _, l := range n {
		for i, slope := range l.gradient {
			l.weights[i] -= learningRate * slope
		}
	}
	return loss, nil
}

func (n network) accuracy(points []point) float64 {
	right := 0
	for _, p := range points {
		if _, scores := n.forward(p); scores[p.label] == slices.Max(scores) {
			right++
		}
	}
	return 100 * float64(right) / float64(len(points))
}

func train(ctx context.Context) error {
	comm, err := ddp.Join(ctx, nil)
	if err != nil {
		return err
	}
	defer comm.Close()
	buckets, err := ddp.NewBuckets(comm, nil)
	if err != nil {
		return err
	}
	defer buckets.Close()
	model := network{{name: "hidden", inputs: inputs, outputs: hidden},
		{name: "output", inputs: hidden, outputs: classes}}
	if err := model.prepare(ctx, comm, buckets); err != nil {
		return err
	}

	points, rank, size := drawPoints(480, 1), comm.Rank(), comm.Size()
	for epoch := 1; epoch <= epochs; epoch++ {
		total := []float64{0}
		for batch := range slices.Chunk(points, batchSize) {
			loss, err := model.step(ctx, buckets, batch[len(batch)*rank/size:len(batch)*(rank+1)/size])
			if err != nil {
				return err
			}
			total[0] += loss
		}
		if err := comm.Run(ctx, ddp.Allreduce(total, total, ddp.Sum)); err != nil {
			return err
		}
		if rank == 0 && epoch%10 == 0 {
			fmt.Printf("epoch %d: loss %.6f\n", epoch, total[0]/float64(len(points)))
		}
	}
	if rank == 0 {
		fmt.Printf("test accuracy: %.1f%%\n", model.accuracy(drawPoints(300, 2)))
	}
	return nil
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := train(ctx); err != nil {
		log.Fatal(err)
	}
}
