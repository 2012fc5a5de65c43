package ddp_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"libddp/ddp"
)

// onDoubles runs two ranks, each with a device of the doubles of the CUDA driver and NCCL.
func onDoubles(t *testing.T, body func(c *ddp.Comm)) {
	build := os.Getenv("DDP_TEST_BUILD")
	if build == "" {
		t.Skip("DDP_TEST_BUILD names no build with the test doubles. `scripts/test go` sets it.")
	}
	job{size: 2, variables: func(rank int) []string {
		return []string{fmt.Sprint("CUDA_DOUBLE_DEVICES=gpu", rank),
			"LIBDDP_CUDA_LIBRARY=" + filepath.Join(build, "lib/libcuda_double.so"),
			"LIBDDP_NCCL_LIBRARY=" + filepath.Join(build, "tests/nccl_double/libnccl.so.2")}
	}}.run(t, body)
}

// carry moves values between the host and the device, as a message to this rank. The host cannot
// touch the double's memory.
func carry(t *testing.T, c *ddp.Comm, send, receive ddp.Call) {
	t.Helper()
	sent := must(c.Start(send))
	ok(t, errors.Join(must(c.Start(receive)).Wait(ctx), sent.Wait(ctx)))
}

func upload(t *testing.T, c *ddp.Comm, to []float32, values ...float32) {
	carry(t, c, ddp.Send(values, c.Rank(), 1), ddp.Recv(to, c.Rank(), 1).On(ddp.Stream{}))
}

func download(t *testing.T, c *ddp.Comm, from []float32) []float32 {
	values := make([]float32, len(from))
	carry(t, c, ddp.Send(from, c.Rank(), 1).On(ddp.Stream{}), ddp.Recv(values, c.Rank(), 1))
	return values
}

func TestCollectivesOnADevice(t *testing.T) {
	onDoubles(t, func(c *ddp.Comm) {
		equal(t, must(ddp.GetDeviceInfo()).Count, 1)
		ok(t, c.AttachDevice(ctx, 0))
		equal(t, c.DeviceTransport(), "nccl")
		memory := must(ddp.AllocOnDevice[float32](c, 2, 0))
		defer memory.Free()
		values := memory.Slice()
		upload(t, c, values, 1, float32(c.Rank()))
		sum := ddp.Allreduce(values, values, ddp.Sum).On(ddp.Stream{})
		ok(t, c.Run(ctx, sum))
		ok(t, must(c.Start(sum)).WaitOnStream(ctx, 0))
		ok(t, c.Synchronize(ctx))
		equal(t, download(t, c, values), []float32{4, 2})
	})
}

func TestAStepOnADevice(t *testing.T) {
	onDoubles(t, func(c *ddp.Comm) {
		b, gradient := oneTensor(t, c, &ddp.BucketOptions{OnDevice: true})
		scaler := must(ddp.NewScaler(4, ddp.ScalerState{GrowthInterval: 1}))
		defer scaler.Close()
		must(scaler.Move(ddp.Stream{}))
		ok(t, errors.Join(b.SetStream(0), b.BeginWithScaler(1, 1, scaler)))
		upload(t, c, gradient, 12, float32(32*c.Rank()))
		ok(t, errors.Join(b.Ready(0), b.Finish(ctx)))
		ok(t, scaler.UpdateOnDevice(must(b.DeviceStatistics()), ddp.Stream{}))
		equal(t, scaler.Scale(), 8)
		tensors := []ddp.Tensor{ddp.TensorOf("weight", gradient).OnDevice()}
		equal(t, must(ddp.Pass{Stream: &ddp.Stream{}}.Scale(tensors, 2)).SumOfSquares, 100)
		equal(t, download(t, c, gradient), []float32{6, 8})
	})
}
