package ddp_test

import (
	"math"
	"slices"
	"testing"

	"libddp/ddp"
)

var chainInputs = []float64{-1, 0.3, 0.9, -0.4, 0.1, 1.5, -2, 0.7, 0.2, -0.8, 1.1}

// A chain has a layer x -> tanh(w x) for each weight. Its output should be half its input.
type chain []float64

func (c chain) run(x float64) float64 {
	for _, weight := range c {
		x = math.Tanh(weight * x)
	}
	return x
}

// pullBack adds to the weights' gradients, and returns the input's.
func (c chain) pullBack(input, gradient float64, sums []float64) float64 {
	for layer := len(c) - 1; layer >= 0; layer-- {
		gradient *= 1 - math.Pow(c[:layer+1].run(input), 2)
		sums[layer] += gradient * c[:layer].run(input)
		gradient *= c[layer]
	}
	return gradient
}

func (c chain) descend(gradients []float64) {
	for layer := range c {
		c[layer] -= 0.1 * gradients[layer]
	}
}

func chainLossGradient(output float64, sample int) float64 {
	return 2 * (output - chainInputs[sample]/2) / float64(len(chainInputs))
}

func stageGradients(t *testing.T, c *ddp.Comm, schedule ddp.Schedule, own chain) []float64 {
	stage, all := c.Rank(), len(chainInputs)
	inputs, outputs := make([]float64, all), make([]float64, all)
	seeds, results := make([]float64, all), make([]float64, all)
	if stage == 0 {
		copy(inputs, chainInputs)
	}
	spans, sums := must(ddp.SplitBatch(all, 4)), make([]float64, len(own))
	works := map[ddp.Action]*ddp.Work{}
	awaitMessage := func(kind ddp.ActionKind, microBatch int) {
		if work := works[ddp.Action{Kind: kind, MicroBatch: microBatch}]; work != nil {
			ok(t, work.Wait(ctx))
		}
	}
	for _, action := range must(schedule.Actions(c.Size(), stage, len(spans))) {
		from, to := spans[action.MicroBatch].Start, spans[action.MicroBatch].End
		switch action.Kind {
		case ddp.RecvActivation:
			works[action] = must(c.Start(ddp.Recv(inputs[from:to], stage-1, 0)))
		case ddp.SendActivation:
			works[action] = must(c.Start(ddp.Send(outputs[from:to], stage+1, 0)))
		case ddp.RecvGradient:
			works[action] = must(c.Start(ddp.Recv(seeds[from:to], stage+1, 0)))
		case ddp.SendGradient:
			works[action] = must(c.Start(ddp.Send(results[from:to], stage-1, 0)))
		case ddp.Forward:
			awaitMessage(ddp.RecvActivation, action.MicroBatch)
			for i := from; i < to; i++ {
				outputs[i] = own.run(inputs[i])
			}
		case ddp.Backward:
			awaitMessage(ddp.RecvGradient, action.MicroBatch)
			for i := from; i < to; i++ {
				if stage == c.Size()-1 {
					seeds[i] = chainLossGradient(outputs[i], i)
				}
				results[i] = own.pullBack(inputs[i], seeds[i], sums)
			}
		}
	}
	for _, work := range works {
		ok(t, work.Wait(ctx))
	}
	return sums
}

func TestThreeStagesFollowOneProcess(t *testing.T) {
	ranks(t, 3, func(c *ddp.Comm) {
		stages := must(ddp.SplitLayers([]float64{2, 1, 1, 1, 1}, c.Size()))
		equal(t, stages, []ddp.Span{{Start: 0, End: 1}, {Start: 1, End: 3}, {Start: 3, End: 5}})
		whole, layers := chain{0.9, -1.2, 0.7, 1.4, -0.8}, stages[c.Rank()]
		first := slices.Clone(whole[layers.Start:layers.End])
		own := slices.Clone(first)
		for step := range 30 {
			own.descend(stageGradients(t, c, []ddp.Schedule{ddp.OneFOneB, ddp.GPipe}[step%2], own))
			sums := make([]float64, len(whole))
			for sample, x := range chainInputs {
				whole.pullBack(x, chainLossGradient(whole.run(x), sample), sums)
			}
			whole.descend(sums)
		}
		equal(t, slices.Equal(own, first), false)
		equal(t, own, whole[layers.Start:layers.End])
	})
}

func TestImpossiblePipelinesAreRefused(t *testing.T) {
	fails(t, errorOf(ddp.SplitLayers(nil, 2)), ddp.ErrArgument, "2 stages but only 0 layers")
	fails(t, errorOf(ddp.SplitBatch(5, -1)), ddp.ErrArgument, "micro-batches is -1")
	fails(t, errorOf(ddp.SplitBatch(-5, 1)), ddp.ErrArgument, "-5 samples")
	fails(t, errorOf(ddp.GPipe.Actions(2, 2, 1)), ddp.ErrArgument, "from 0 to 1")
	fails(t, errorOf(ddp.GPipe.Actions(2, 0, 1<<40)), ddp.ErrArgument, "too many")
	equal(t, must(ddp.ForwardOnly.Actions(1, 0, 1)), []ddp.Action{{Kind: ddp.Forward}})
	equal(t, len(must(ddp.SplitBatch(0, 3))), 0)
}
