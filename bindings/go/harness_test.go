package ddp_test

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"libddp/ddp"
)

// patience is for what must happen, however busy the machine is.
const patience = 2 * time.Minute

var ctx = context.Background()

func TestMain(m *testing.M) {
	os.Setenv("LIBDDP_INTERFACE", "lo")
	m.Run()
}

// A folderStore lets the ranks of a test meet.
type folderStore string

func (f folderStore) path(key string) string {
	return filepath.Join(string(f), url.PathEscape(key))
}

func (f folderStore) Set(key string, value []byte) error {
	draft := fmt.Sprint(f.path(key), ".", os.Getpid())
	return errors.Join(os.WriteFile(draft, value, 0o600), os.Rename(draft, f.path(key)))
}

func (f folderStore) Get(key string) ([]byte, bool, error) {
	value, err := os.ReadFile(f.path(key))
	if errors.Is(err, os.ErrNotExist) {
		return nil, false, nil
	}
	return value, true, err
}

func jobFolder() folderStore { return folderStore(os.Getenv("DDP_TEST_FOLDER")) }

// announce and await order the ranks without libddp.
func announce(t *testing.T, event string) { t.Helper(); ok(t, jobFolder().Set(event, nil)) }

func await(t *testing.T, event string) {
	t.Helper()
	eventually(t, func() bool { _, found, _ := jobFolder().Get(event); return found })
}

func eventually(t *testing.T, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Since(start) > patience {
			t.Fatal("waited in vain")
		}
	}
}

// A job runs the calling test again in a process for each rank.
type job struct {
	size      int
	lastDies  bool                    // the last rank ends by SIGKILL
	variables func(rank int) []string // added to the environment
}

func ranks(t *testing.T, size int, body func(c *ddp.Comm)) { job{size: size}.run(t, body) }

func (j job) run(t *testing.T, body func(c *ddp.Comm)) {
	if rank, err := strconv.Atoi(os.Getenv("DDP_TEST_RANK")); err == nil {
		c, err := ddp.Join(ctx,
			&ddp.Options{Rank: rank, Size: j.size, Store: jobFolder(), Timeout: patience})
		ok(t, err)
		defer c.Close()
		body(c)
		return
	}
	folder := t.TempDir()
	var running sync.WaitGroup
	for rank := range j.size {
		variables := []string{fmt.Sprint("DDP_TEST_RANK=", rank), "DDP_TEST_FOLDER=" + folder,
			"NCCL_DOUBLE_FOLDER=" + folder}
		if j.variables != nil {
			variables = append(variables, j.variables(rank)...)
		}
		running.Add(1)
		go func() {
			defer running.Done()
			output, err := again(t, variables...)
			if j.lastDies && rank == j.size-1 {
				if err == nil || !strings.Contains(err.Error(), "killed") {
					t.Errorf("rank %d was not killed: %v\n%s", rank, err, output)
				}
			} else if err != nil {
				t.Errorf("rank %d: %v\n%s", rank, err, output)
			}
		}()
	}
	running.Wait()
}

// again runs the calling test in a new process.
func again(t *testing.T, variables ...string) (string, error) {
	output, err := execute(variables, os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$",
		fmt.Sprint("-test.timeout=", 2*patience))
	if err == nil && !strings.Contains(output, "--- PASS: "+t.Name()) {
		err = errors.New("the test did not run")
	}
	return output, err
}

func execute(variables []string, program string, arguments ...string) (string, error) {
	command := exec.Command(program, arguments...)
	command.Env = append(append(os.Environ(), "GORACE=atexit_sleep_ms=0"), variables...)
	output, err := command.CombinedOutput()
	return string(output), err
}

// alone returns a communicator of one rank, in this process.
func alone(t *testing.T) *ddp.Comm {
	c, err := ddp.Join(ctx, nil)
	ok(t, err)
	t.Cleanup(func() { ok(t, c.Close()) })
	return c
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func errorOf[T any](_ T, err error) error { return err }

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %+v, want %+v", got, want)
	}
}

func fails(t *testing.T, err, kind error, phrases ...string) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("got the error %#v, want %v", err, kind)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			t.Fatalf("%q lacks %q", err, phrase)
		}
	}
}

// isWaiting reports whether an operation of this rank has begun and not ended.
func isWaiting(c *ddp.Comm) func() bool {
	return func() bool { return must(c.Counters()).Running > 0 }
}
