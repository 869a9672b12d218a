"""A library gives back its threads, its memory and its code."""

import platform
import shutil
from pathlib import Path

import tilewright as tw
from c_programs import STRICT, build, check
from export_cases import exported, model, rewrite_manifest
from support import run_python
from tilewright.runtime import manifest

PRELUDE = r"""
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXPECT(c) if (!(c)) { fprintf(stderr, "not so: %s", #c); exit(1); }
/* A thread that has been joined may be listed for a moment longer. */
#define SOON(c) { for (int n = 0; n < 3000 && !(c); n++) usleep(10000); EXPECT(c) }

int threads(void) {
  int count = -2;
  DIR* tasks = opendir("/proc/self/task");
  while (readdir(tasks)) count++;
  closedir(tasks);
  return count;
}
"""
NET = """
#include "net.h"
static float ones[8 * 700 * 700];
static int (*run)(net_model*, const net_tensor*, net_tensor*, int64_t*);
float answer(net_model* model, int side) {
  float y[10];
  net_tensor input = {ones, sizeof ones, 4, {1, 8, side, side}}, output = {y, sizeof y, 0, {0}};
  EXPECT(run(model, &input, &output, NULL) == NET_OK)
  return y[0];
}
"""
FLAGS = [flag for flag in STRICT if flag != "-pedantic"]


def run_c(tmp_path, body, *arguments, before="", links=()):
    source = f"{PRELUDE}{before}\nint main(int argc, char** argv) {{ (void)argc; alarm(200); {body}\nreturn 0; }}\n"
    flags = [*FLAGS, "-iquote", exported("net"), "-iquote", tmp_path]
    check([build(source, links, tmp_path / "main", flags=flags), *arguments])


def test_closing_the_last_model_ends_the_threads_and_opening_again_works(tmp_path):
    body = """
    run = net_run;
    ones[99] = 1;
    for (int round = 0, status; round < 3; round++) {
      net_model *first, *second;
      EXPECT(!net_open(argv[1], 4, &first) && !net_open(argv[1], 2, &second))
      float want = answer(first, 30);
      if (round) answer(first, 700); /* Enough memory for a timer. */
      if (round == 2) usleep(20000); /* The workers fall asleep. */
      if (!fork()) {
        alarm(100);
        if (round == 1) EXPECT(answer(first, 30) == want)
        net_close(first);
        net_close(second);
        SOON(threads() == 1)
        exit(0);
      }
      EXPECT(wait(&status) > 0 && status == 0)
      net_close(first);
      EXPECT(threads() >= 4 && answer(second, 30) == want)
      net_close(second);
      SOON(threads() == 1)
    }
    """
    run_c(tmp_path, body, exported("net") / "net.weights", before=NET, links=[exported("net")])


def test_threads_open_run_and_close_at_once(tmp_path):
    work = """
    static float want;
    static void* work(void* weights) {
      for (int n = 0; n < 200; n++) {
        net_model* model;
        EXPECT(!net_open(weights, 1 + n % 4, &model))
        float got = answer(model, 12);
        if (!want) want = got;
        EXPECT(got == want)
        net_close(model);
      }
      return NULL;
    }"""
    body = """
    pthread_t callers[3];
    run = net_run;
    ones[99] = 1;
    work(argv[1]);
    for (int n = 0; n < 3; n++) EXPECT(!pthread_create(&callers[n], NULL, work, argv[1]))
    for (int n = 0; n < 3; n++) pthread_join(callers[n], NULL);
    SOON(threads() == 1)
    """
    run_c(tmp_path, body, exported("net") / "net.weights", before=NET + work, links=[exported("net")])


def test_dlclose_unloads_the_library_even_if_a_model_is_left_open(tmp_path):
    body = """
    for (int round = 0; round < 4; round++) {
      void* library = dlopen(argv[2], RTLD_NOW);
      int (*open)(const char*, int, net_model**) = dlsym(library, "net_open");
      void (*close)(net_model*) = dlsym(library, "net_close");
      net_model* model;
      run = dlsym(library, "net_run");
      EXPECT(!open(argv[1], 4, &model))
      answer(model, round < 2 ? 30 : 700);
      if (round % 2) close(model);
      EXPECT(!dlclose(library) && !dlopen(argv[2], RTLD_NOW | RTLD_NOLOAD))
      SOON(threads() == 1)
    }
    """
    run_c(tmp_path, body, exported("net") / "net.weights", exported("net") / "libnet.so", before=NET)


def test_a_kernel_library_ends_its_threads_when_asked_or_unloaded(tmp_path):
    archive, *_ = tw.export_kernels({"variant": {"op": "depthwise_conv2d", "window": 1}}, tmp_path / "k", name="k")
    check(["cc", "-shared", "-Wl,--whole-archive", archive, "-Wl,--no-whole-archive", "-o", tmp_path / "k.so"])
    body = """
    static float x[64 * 99 * 99], w[64], y[64 * 99 * 99];
    k_sizes sizes = {1, 64, 99, 99, 64};
    void* library = dlopen(argv[1], RTLD_NOW);
    __typeof__(k_at)* at = dlsym(library, "k_at");
    __typeof__(k_run)* run = dlsym(library, "k_run");
    __typeof__(k_stop)* stop = dlsym(library, "k_stop");
    EXPECT(stop)
    for (int round = 1; round <= 3; round++) {
      x[64 * 99 * 99 - 1] = 3, w[63] = round;
      EXPECT(!run(at(0), &sizes, x, w, NULL, y, NULL, 0, 3) && y[64 * 99 * 99 - 1] == 3 * round && threads() == 3)
      if (round < 3) stop();
      else dlclose(library);
      SOON(threads() == 1)
    }
    """
    run_c(tmp_path, body, tmp_path / "k.so", before='#include "k/k.h"')


def test_dropped_models_and_failed_loads_leave_no_thread_library_or_file(tmp_path):
    script = """
        import gc, os, sys, time, numpy as np, tilewright as tw
        def held():
            libraries = sum("(deleted)" in line for line in open("/proc/self/maps"))
            return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), libraries
        feeds, before = {"x": np.ones((1, 8, 30, 30), "float32")}, held()
        gc.disable()
        for folder in sys.argv[2:] * 2:
            first, second = tw.load(folder, threads=4), tw.load(folder, threads=4)
            want = first.run(feeds)["y"]
            del first
            assert (second.run(feeds)["y"] == want).all() and held()[0] >= before[0] + 3
            del second
        try:
            tw.load(sys.argv[1])
        except tw.Error as problem:
            print(problem)
        for _ in range(1000):
            if held() != before:
                time.sleep(0.01)
        assert held() == before, (held(), before)
    """
    tw.export(model("lookup"), tmp_path / "damaged")
    (tmp_path / "damaged/model.weights").write_bytes(b"")
    assert "has 0 bytes" in run_python(script, tmp_path / "damaged", exported("net"), exported("other_net"))


def test_a_library_whose_threads_never_end_stays_loaded_and_is_used_again(tmp_path):
    folder = Path(shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "export"))
    (folder / "thread.c").write_text("""
        #include <pthread.h>
        #include <unistd.h>
        static void* work(void* nothing) { for (;;) usleep(100); return nothing; }
        __attribute__((constructor)) static void start(void) { pthread_t id; pthread_create(&id, NULL, work, NULL); }
    """)
    check(["cc", "-shared", "-fPIC", "old.c", "thread.c", "-o", "libold.so"], cwd=folder)
    code = (folder / "libold.so").read_bytes()
    rewrite_manifest(folder, triple=platform.machine(), files={"libold.so": [len(code), manifest.digest(code)]})
    script = """
        import os, sys, time, numpy as np, tilewright as tw
        before = len(os.listdir("/proc/self/task"))
        for _ in range(5):
            tw.load(sys.argv[1]).run({"x": np.ones((2, 2), "float32")})
            time.sleep(0.01)
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_python(script, folder) == "1\n"
