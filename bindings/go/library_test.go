package ddp_test

import (
	"cmp"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"libddp/ddp"
)

func run(t *testing.T, program string, arguments ...string) string {
	t.Helper()
	output, err := execute(nil, program, arguments...)
	if err != nil {
		t.Fatalf("%s %v: %v\n%s", program, arguments, err, output)
	}
	return output
}

func TestInfoAndSettings(t *testing.T) {
	info := must(ddp.GetInfo())
	equal(t, info.Version, ddp.Version())
	equal(t, info.SharedMemory && slices.Contains(info.AvailableKernels, info.Kernels), true)
	t.Setenv("LIBDDP_TIMEOUT", "77")
	equal(t, slices.ContainsFunc(must(ddp.Settings()), func(s ddp.Setting) bool {
		return s.Name == "LIBDDP_TIMEOUT" && s.IsSet && s.Value == "77"
	}), true)
	equal(t, ddp.ErrPeerLost.Error(), "DDP_ERROR_PEER_LOST")
}

func TestWarningsReachTheLogger(t *testing.T) {
	log := must(os.Create(filepath.Join(t.TempDir(), "log")))
	defer log.Close()
	ddp.SetLogger(slog.New(slog.NewTextHandler(log, nil)))
	defer ddp.SetLogger(nil)
	c := alone(t)
	ok(t, c.Run(ctx, ddp.Barrier()))
	fails(t, c.Run(ctx, ddp.Recv(make([]int8, 1), 0, 0).Timeout(time.Millisecond)), ddp.ErrTimeout)
	ok(t, c.Close())
	logged := must(os.ReadFile(log.Name()))
	if !regexp.MustCompile("WARN.*rank 0 has failed").Match(logged) {
		t.Fatalf("the log holds %q", logged)
	}
}

func TestALibraryThatIsTooOld(t *testing.T) {
	if needed := os.Getenv("DDP_TEST_NEEDED"); needed != "" {
		ddp.SetLogger(slog.Default())
		for _, err := range []error{errorOf(ddp.Join(ctx, nil)), errorOf(ddp.GetInfo()),
			errorOf(ddp.Settings()), errorOf(ddp.NewScaler(1, ddp.ScalerState{})),
			errorOf(ddp.Pass{}.Scale(nil, 1)), errorOf(ddp.GetDeviceInfo())} {
			fails(t, err, ddp.ErrUnsupported, "version 0.9.3", "needs "+needed)
		}
		return
	}
	// It has no function but ddp_version.
	folder := t.TempDir()
	run(t, cmp.Or(os.Getenv("CC"), "cc"), "-shared", "-fPIC", "testdata/old_library.c",
		"-Wl,--version-script=testdata/old_library.map", "-o", filepath.Join(folder, "libddp.so.1"))
	version := ddp.Version()
	output, err := again(t, "LD_LIBRARY_PATH="+folder,
		"DDP_TEST_NEEDED="+version[:strings.LastIndex(version, ".")])
	if err != nil {
		t.Fatal(err, output)
	}
}

func TestTheExampleLearnsTheSameOnAnyNumberOfRanks(t *testing.T) {
	program := filepath.Join(t.TempDir(), "spirals")
	run(t, "go", "build", "-o", program, "./examples/spirals")
	figures := func(output string) (loss, accuracy float64) {
		found := regexp.MustCompile(`loss (\S+)\ntest accuracy: (\S+)%`).FindStringSubmatch(output)
		if found == nil {
			t.Fatal(output)
		}
		return must(strconv.ParseFloat(found[1], 64)), must(strconv.ParseFloat(found[2], 64))
	}
	lossOfOne, accuracy := figures(run(t, program))
	lossOfThree, _ := figures(run(t, "ddp", "run", "-n", "3", program))
	if accuracy < 95 || max(lossOfOne-lossOfThree, lossOfThree-lossOfOne) > 1e-3 {
		t.Fatal(accuracy, lossOfOne, lossOfThree)
	}
}

func TestThePagesExampleRuns(t *testing.T) {
	page := string(must(os.ReadFile("../../docs/go.md")))
	var blocks []string
	for _, found := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(page, -1) {
		blocks = append(blocks, found[1])
	}
	// The later blocks continue main, which ends the first.
	source := strings.TrimSuffix(blocks[0], "}\n") + strings.Join(blocks[1:], "") + "}\n"
	folder := t.TempDir()
	ok(t, os.WriteFile(filepath.Join(folder, "go.mod"), []byte("module page\ngo 1.24\n"), 0o600))
	ok(t, os.WriteFile(filepath.Join(folder, "main.go"), []byte(source), 0o600))
	commands := regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(page, -1)
	equal(t, len(commands), 1)
	script := strings.Replace(commands[0][1], "/path/to/libddp/bindings/go", `"$1"`, 1)
	output := run(t, "sh", "-ec", `cd "$0"; `+script, folder, must(os.Getwd()))
	for _, line := range []string{"sum: [3 20]\n", "ranks: [0 1]\n", "mean: 0.5\n"} {
		equal(t, strings.Count(output, line), 2)
	}
}
