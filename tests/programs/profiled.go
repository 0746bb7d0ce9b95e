// Writes Go's own CPU and heap profiles of itself into the current folder.
package main

import (
	"context"
	"os"
	"runtime"
	"runtime/pprof"
	"syscall"
)

var sink int
var held [][]byte

func mix(n int) { sink = sink*31 + n }

func cpuNanoseconds() int64 {
	var usage syscall.Rusage
	syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return usage.Utime.Nano()
}

//go:noinline
func spin(milliseconds int64) {
	for end := cpuNanoseconds() + milliseconds*1e6; cpuNanoseconds() < end; {
		for i := 0; i < 1e6; i++ {
			mix(i)
		}
	}
}

type Tree struct{}

//go:noinline
func (t *Tree) descend(depth int) {
	held = append(held, make([]byte, 4096<<depth))
	spin(60)
	if depth > 0 {
		t.descend(depth - 1)
	}
}

func main() {
	runtime.MemProfileRate = 1
	cpu, _ := os.Create("cpu.pb.gz")
	pprof.StartCPUProfile(cpu)
	pprof.Do(context.Background(), pprof.Labels("phase", "tree"), func(context.Context) {
		new(Tree).descend(4)
	})
	spin(200)
	pprof.StopCPUProfile()
	runtime.GC()
	heap, _ := os.Create("heap.pb.gz")
	pprof.WriteHeapProfile(heap)
}
