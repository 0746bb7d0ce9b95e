// chains CASE [MS]: spins in that chain, for MS of CPU time or for ever.
// The tests read the marks at the ends of lines.
package main

import (
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"syscall"
	"time"
)

var cases = map[string]func(){
	"plain": plain, "clock": clock, "growth": growth, "system": system, "fault": fault,
	"signals": signals, "yield": yield, "preempted": preempted, "naps": naps, "blocked": blocked,
	"calls": calls,
}

var sink int

//go:noinline
func spin(turns int) { // spin
	for turn := 0; turn != turns; turn++ {
		sink += turn
	}
}

func inlined(turns int) { // inlined
	spin(turns) // inlined calls
}

//go:noinline
func generic[T any](_ T, turns int) { // generic
	inlined(turns) // generic calls
}

type value struct{ turns, unused int }

//go:noinline
func (v value) method() { generic("", v.turns) }

// A call through this passes a wrapper, (*value).method.
var object interface{ method() } = &value{turns: -1}

func plain() { object.method() }

func calls() {
	for n := 0; n < 100; n++ {
		value{turns: 1000}.method()
	}
	os.Exit(0)
}

func clock() {
	for start := time.Now(); ; {
		sink += int(time.Since(start)) + time.Now().Nanosecond()
	}
}

//go:noinline
func descend(depth int) int {
	if depth == 0 {
		return 0
	}
	return descend(depth-1) + 1
}

func grow(done chan int) { done <- descend(2000) }

func growth() {
	for done := make(chan int); ; <-done {
		go grow(done)
	}
}

func system() {
	for pcs := make([]uintptr, 16); ; {
		runtime.Callers(0, pcs)
	}
}

//go:noinline
func load(from *int) int { return *from }

func fault() {
	defer spin(-1)
	load(nil)
}

// Most of the time goes to the handler, in which Go's profiler walks this deep stack.
func signals() {
	runtime.SetCPUProfileRate(1)
	runtime.LockOSThread()
	raise(60)
}

//go:noinline
func raise(depth int) {
	if depth > 0 {
		raise(depth - 1)
	}
	for pid, tid := os.Getpid(), syscall.Gettid(); ; {
		syscall.Tgkill(pid, tid, syscall.SIGPROF)
	}
}

func yield() {
	for {
		runtime.Gosched()
	}
}

func preempted() {
	go spin(-1)
	for {
		runtime.GC()
	}
}

func naps() {
	for {
		syscall.Nanosleep(&syscall.Timespec{Nsec: 2e6}, nil)
	}
}

func blocked() { syscall.Read(0, make([]byte, 1)) }

func cpuTime() time.Duration {
	var used syscall.Rusage
	syscall.Getrusage(syscall.RUSAGE_SELF, &used)
	return time.Duration(used.Utime.Nano() + used.Stime.Nano())
}

// Counted from here, because start-up can take as long in an emulator.
func exitAfter(ms int) {
	for end := cpuTime() + time.Duration(ms)*time.Millisecond; cpuTime() < end; {
		time.Sleep(20 * time.Millisecond)
	}
	os.Exit(0)
}

func main() {
	if len(os.Args) > 2 {
		ms, _ := strconv.Atoi(os.Args[2])
		go exitAfter(ms)
	}
	debug.SetGCPercent(-1)
	os.Stdout.WriteString("ready\n")
	cases[os.Args[1]]()
}
