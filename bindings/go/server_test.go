package ddp_test

import (
	"errors"
	"slices"
	"testing"

	"libddp/ddp"
)

func TestWorkersWithUnequalStepsSettleOnTheServersThatTheyName(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		server := must(ddp.NewServer(ddp.ServerOptions{Address: "127.0.0.1:0"}))
		b := must(ddp.NewBuckets(c, &ddp.BucketOptions{Strategy: ddp.StrategyParameterServer,
			Staleness: 1, Servers: server.Address()}))
		must(b.Declare("weight", 1000, ddp.Float32))
		ok(t, b.Commit(ctx))
		for range 2 + 3*c.Rank() {
			ok(t, b.Begin(1, 1, 1))
			copy(must(ddp.Gradient[float32](b, 0)), slices.Repeat([]float32{1}, 1000))
			ok(t, errors.Join(b.Ready(0), b.Finish(ctx)))
			ok(t, b.Update(ctx, []ddp.Optimizer{ddp.SGD{LearningRate: 1}}, nil))
		}
		ok(t, b.Settle(ctx))
		equal(t, must(ddp.Parameter[float32](b, 0)), slices.Repeat([]float32{-7}, 1000))
		equal(t, len(must(b.LostWorkers())), 0)
		equal(t, must(server.Load()).BytesReceived > 7*400*4, true)
		ok(t, errors.Join(b.Close(), c.Run(ctx, ddp.Barrier()), server.Close(), server.Close()))
		fails(t, errorOf(server.Load()), ddp.ErrState, "closed")

		fails(t, errorOf(ddp.NewServer(ddp.ServerOptions{Address: "no port"})), ddp.ErrArgument, "@name")
		b = must(ddp.NewBuckets(c, &ddp.BucketOptions{Strategy: ddp.StrategyBytePS, SharedServers: -1}))
		fails(t, b.Commit(ctx), ddp.ErrSetting, "no server")
		ok(t, b.Close())
	})
}
