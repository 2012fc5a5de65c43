package ddp_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"libddp/ddp"
)

type celsius float32

func sums[T ddp.Element](t *testing.T, c *ddp.Comm, name string) {
	t.Helper()
	equal(t, ddp.DTypeOf[T]().String(), name)
	in, out := []T{T(c.Rank() + 1), 7}, make([]T, 2)
	ok(t, c.Run(ctx, ddp.Allreduce(in, out, ddp.Sum)))
	equal(t, out, []T{6, 21})
}

func TestEveryElementType(t *testing.T) {
	ranks(t, 3, func(c *ddp.Comm) {
		sums[float32](t, c, "float32")
		sums[float64](t, c, "float64")
		sums[int8](t, c, "int8")
		sums[uint8](t, c, "uint8")
		sums[int32](t, c, "int32")
		sums[int64](t, c, "int64")
		sums[celsius](t, c, "float32")
		half, brain := []ddp.F16{0x3c00}, []ddp.BF16{0x3f80} // 1
		ok(t, c.Run(ctx, ddp.Allreduce(half, half, ddp.Sum)))
		ok(t, c.Run(ctx, ddp.Allreduce(brain, brain, ddp.Sum)))
		equal(t, half[0], 0x4200) // 3
		equal(t, brain[0], 0x4040)
	})
}

func TestEveryOp(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		in := [][]int32{{12, 0}, {10, 4}}[c.Rank()]
		for op, want := range [][]int32{ddp.Sum: {22, 4}, ddp.Avg: {11, 2}, ddp.Prod: {120, 0},
			ddp.Min: {10, 0}, ddp.Max: {12, 4}, ddp.BitAnd: {8, 0}, ddp.BitOr: {14, 4},
			ddp.BitXor: {6, 4}, ddp.LogicalAnd: {1, 0}, ddp.LogicalOr: {1, 1}, ddp.LogicalXor: {0, 1}} {
			if want != nil {
				out := make([]int32, 2)
				ok(t, c.Run(ctx, ddp.Allreduce(in, out, ddp.Op(op))))
				equal(t, out, want)
			}
		}
	})
}

func TestEveryCollectiveInEveryWay(t *testing.T) {
	type row = []int64
	ranks(t, 3, func(c *ddp.Comm) {
		rank := c.Rank()
		r := int64(rank)
		one, three := row{r + 1}, row{10*r + 1, 10*r + 2, 10*r + 3}
		ragged := ddp.Blocks{Counts: []int{0, 1, 2}}
		backwards := ddp.Blocks{Counts: []int{0, 1, 2}, Offsets: []int{0, 3, 0}}
		own := ddp.Blocks{Counts: []int{rank, rank, rank}}
		all := func(want row) [3]row { return [3]row{want, want, want} }
		cases := []struct {
			call func(out row) ddp.Call
			want [3]row
		}{
			{func(out row) ddp.Call { return ddp.Allreduce(three, out, ddp.Sum) }, all(row{33, 36, 39})},
			{func(out row) ddp.Call { copy(out, three); return ddp.Broadcast(out, 1) }, all(row{11, 12, 13})},
			{func(out row) ddp.Call { return ddp.Allgather(one, out) }, all(row{1, 2, 3})},
			{func(out row) ddp.Call { return ddp.Reduce(three, out, ddp.Max, 1) }, [3]row{1: {21, 22, 23}}},
			{func(out row) ddp.Call { return ddp.ReduceScatter(three, out, ddp.Sum) }, [3]row{{33}, {36}, {39}}},
			{func(out row) ddp.Call { return ddp.Gather(one, out, 2) }, [3]row{2: {1, 2, 3}}},
			{func(out row) ddp.Call { return ddp.Scatter(three, out, 2) }, [3]row{{21}, {22}, {23}}},
			{func(out row) ddp.Call { return ddp.Alltoall(three, out) }, [3]row{{1, 11, 21}, {2, 12, 22}, {3, 13, 23}}},
			{func(row) ddp.Call { return ddp.Barrier() }, all(nil)},
			{func(out row) ddp.Call { return ddp.Allreduce(nil, out, ddp.Sum) }, all(nil)},
			{func(out row) ddp.Call { return ddp.Allgatherv(three[:r], out, backwards) }, all(row{21, 22, 0, 11})},
			{func(out row) ddp.Call { return ddp.ReduceScatterv(three, ragged, out, ddp.Sum) }, [3]row{nil, {33}, {36, 39}}},
			{func(out row) ddp.Call { return ddp.Gatherv(three[:r], out, ragged, 1) }, [3]row{1: {11, 21, 22}}},
			{func(out row) ddp.Call { return ddp.Scatterv(three, ragged, out, 1) }, [3]row{nil, {11}, {12, 13}}},
			{func(out row) ddp.Call { return ddp.Alltoallv(three, ragged, out, own) }, [3]row{nil, {1, 11, 21}, {2, 3, 12, 13, 22, 23}}},
		}
		for _, way := range []func(ddp.Call) error{
			func(call ddp.Call) error { return c.Run(ctx, call) },
			func(call ddp.Call) error { return c.Run(ctx, call.Label("named").Timeout(patience)) },
			func(call ddp.Call) error { return must(c.Start(call)).Wait(ctx) },
			func(call ddp.Call) error { return c.RunGroup(ctx, call, ddp.Barrier()) },
			func(call ddp.Call) error { return must(c.StartGroup(call)).Wait(ctx) },
		} {
			for _, each := range cases {
				out := slices.Clone(each.want[rank])
				clear(out)
				ok(t, way(each.call(out)))
				equal(t, out, each.want[rank])
			}
		}
	})
}

func TestMessages(t *testing.T) {
	ranks(t, 3, func(c *ddp.Comm) {
		next, before := (c.Rank()+1)%3, (c.Rank()+2)%3
		own, got := []int32{int32(c.Rank()), 9}, make([]int32, 5)
		var message ddp.Message
		ok(t, c.RunGroup(ctx, ddp.Send(own, next, 4), ddp.RecvUpTo(got, before, ddp.AnyTag, &message)))
		equal(t, message, ddp.Message{Rank: before, Tag: 4, Count: 2})
		equal(t, got, []int32{int32(before), 9, 0, 0, 0})

		receive := must(c.Start(ddp.RecvUpTo(got[2:], ddp.AnyRank, 5, &message)))
		ok(t, c.Run(ctx, ddp.Send(own[1:], before, 5)))
		<-receive.Done()
		equal(t, message, ddp.Message{Rank: next, Tag: 5, Count: 1})
		equal(t, got[2], 9)
	})
}

func TestDerivedCommunicators(t *testing.T) {
	ranks(t, 3, func(c *ddp.Comm) {
		equal(t, []int{c.Size(), c.Host(2), c.Host(3)}, []int{3, 0, -1})
		pair := must(c.Split(ctx, []int{0, ddp.NoColour, 0}[c.Rank()], -c.Rank()))
		defer pair.Close()
		if c.Rank() == 1 {
			equal(t, pair, nil)
			return
		}
		equal(t, []int{pair.Size(), pair.JobRank(0), pair.JobRank(1)}, []int{2, 2, 0})
		turned := must(pair.Subset(ctx, []int{1, 0}))
		defer turned.Close()
		order := make([]int64, 2)
		ok(t, turned.Run(ctx, ddp.Allgather([]int64{int64(c.Rank())}, order)))
		equal(t, order, []int64{0, 2})
	})
}

func TestSharedMemory(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		memory := must(ddp.Alloc[float32](c, 1<<16))
		values := memory.Slice()
		values[len(values)-1] = float32(c.Rank() + 1)
		ok(t, must(c.Start(ddp.Allreduce(values, values, ddp.Sum))).Wait(ctx))
		ok(t, c.Close())
		equal(t, values[1<<16-2:], []float32{0, 3})
		ok(t, memory.Free())
		ok(t, memory.Free())
		equal(t, memory.Slice(), nil)
	})
}

func TestStoppingTogether(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		equal(t, must(c.ShouldStop(ctx)), -1)
		if c.Rank() == 1 {
			c.RequestStop()
		}
		equal(t, must(c.ShouldStop(ctx)), 1)
	})
}

func TestInsight(t *testing.T) {
	ranks(t, 2, func(c *ddp.Comm) {
		before := must(c.Counters()).Operations
		ok(t, c.Run(ctx, ddp.Reduce(make([]int8, 5), make([]int8, 5), ddp.Max, 1).Label("votes")))
		equal(t, must(c.Counters()).Operations, before+1)
		history := must(c.History())
		last := history[len(history)-1]
		equal(t, []any{last.Name, last.Label, last.Count, last.DType, last.Op, last.Peer, last.Err},
			[]any{"reduce", "votes", uint64(5), ddp.Int8, ddp.Max, 1, nil})
		path := filepath.Join(t.TempDir(), "timeline.json")
		ok(t, c.WriteTimeline(path))
		equal(t, strings.Contains(string(must(os.ReadFile(path))), "votes"), true)
		equal(t, must(c.Failure()), nil)
	})
}
