/* Preloaded into cicc or cudafe++, this pauses the tool at the end of its input, and forks it for each job.
 *
 * The tool reads a prefix from stdin, in place of its input file. Each fork reads on in a job's own text.
 * paused.py starts the tool, and is the other end of the socket.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* The tool's file names all start with /proc/self/fd/200, so a fork moves them by reopening that descriptor. */
enum { FOLDER = 200, LISTENER = 201, MAX_JOBS = 512, MAX_PLACES = 1024, SLOTS = 10, SLOT_BYTES = 512, ODD_END = 99 };
static const char SLOT_PREFIX[] = "kbuild-slot-", SLOT_IN_A_MODULE_ID[] = "_kbuild_slot_";

static int job_text = -1; /* in a fork, the whole text of its job */
static off_t job_shift;    /* how much later the prefix ends in that text than in stdin */
static char *places[MAX_PLACES]; /* where the tool keeps a string that differs between jobs */
static int place_count, descriptors_at_start;

static int count_descriptors(void) {
  int count = 0;
  for (int descriptor = 0; descriptor < 1024; descriptor++) count += fcntl(descriptor, F_GETFD) >= 0;
  return count;
}

/* Leaves the process that started the tool, so that nobody has to wait for it. */
__attribute__((constructor)) static void detach(void) {
  int folder, listener;
  const char *descriptors = getenv("_KBUILD_PAUSE");
  if (!descriptors || sscanf(descriptors, "%d %d", &folder, &listener) != 2) return;
  if (fork()) _exit(0);
  if (dup2(folder, FOLDER) < 0 || dup2(listener, LISTENER) < 0) _exit(1);
  close(folder);
  close(listener);
  unsetenv("_KBUILD_PAUSE");
  int pid_file = open("pid", O_WRONLY | O_CREAT, 0600);
  dprintf(pid_file, "%d", getpid());
  close(pid_file);
  descriptors_at_start = count_descriptors();
}

/* Some headers make the tool derive its module id from a slot. No job could change that id, so the pause is too late. */
static void refuse_if_id_is_made(const char *start, const char *end) {
  if (!memmem(start, end - start, SLOT_IN_A_MODULE_ID, strlen(SLOT_IN_A_MODULE_ID))) return;
  close(open("too-late", O_WRONLY | O_CREAT, 0600));
  _exit(1);
}

/* Finds the slots. A slot is "kbuild-slot-N", padded to SLOT_BYTES, and stands for a job's Nth string. */
static void find_slots(void) {
  char line[4352], access[5];
  unsigned long start, end;
  FILE *maps = fopen("/proc/self/maps", "r");
  while (maps && fgets(line, sizeof line, maps)) {
    if (sscanf(line, "%lx-%lx %4s", &start, &end, access) != 3 || strncmp(access, "rw", 2)) continue;
    refuse_if_id_is_made((char *)start, (char *)end);
    for (char *at = (char *)start; (at = memmem(at, (char *)end - at, SLOT_PREFIX, strlen(SLOT_PREFIX))); at++) {
      if ((char *)end - at <= SLOT_BYTES || strnlen(at, SLOT_BYTES + 1) != SLOT_BYTES) continue;
      if (place_count == MAX_PLACES) _exit(1);
      places[place_count++] = at;
    }
  }
  if (!maps) _exit(1);
  fclose(maps);
}

static void reopen(int descriptor, const char *name, int flags) {
  int opened = openat(FOLDER, name, flags, 0600);
  if (opened < 0 || dup2(opened, descriptor) < 0) _exit(ODD_END);
  close(opened);
}

/* Turns a fork into a job. The request has its folder and working directory, and strings: an offset, $PWD, the slots. */
static void become_job(int connection) {
  static char strings[(SLOTS + 10) * SLOT_BYTES];
  union { struct cmsghdr header; char bytes[CMSG_SPACE(2 * sizeof(int))]; } control;
  struct iovec buffer = {strings, sizeof strings - SLOTS - 2};
  struct msghdr request = {.msg_iov = &buffer, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
  int folders[2];
  if (recvmsg(connection, &request, 0) <= 0 || request.msg_flags || !CMSG_FIRSTHDR(&request)) _exit(ODD_END);
  memcpy(folders, CMSG_DATA(&control.header), sizeof folders);
  if (dup2(folders[0], FOLDER) < 0 || fchdir(folders[1])) _exit(ODD_END);
  if ((job_text = openat(FOLDER, "input.ii", O_RDONLY)) < 0) _exit(ODD_END);
  reopen(1, "stdout", O_WRONLY | O_CREAT);
  reopen(2, "stderr", O_WRONLY | O_CREAT);
  job_shift = atol(strings) - lseek(0, 0, SEEK_END);
  char *pwd = strchr(strings, 0) + 1, *values[SLOTS];
  setenv("PWD", pwd, 1);
  for (int slot = 0; slot < SLOTS; slot++) values[slot] = strchr(slot ? values[slot - 1] : pwd, 0) + 1;
  for (int place = 0; place < place_count; place++) {
    unsigned slot = places[place][strlen(SLOT_PREFIX)] - '0';
    if (slot < SLOTS) strncpy(places[place], values[slot], SLOT_BYTES);
  }
  dprintf(connection, "%d", getpid());
}

static double seconds(struct timeval time) { return time.tv_sec + time.tv_usec / 1e6; }
static void wake(int signal) { (void)signal; }

/* Serves jobs until the socket's file is removed. It returns only in a fork. */
static void serve(void) {
  static struct pollfd watched[1 + MAX_JOBS] = {{LISTENER, POLLIN, 0}};
  static pid_t jobs[1 + MAX_JOBS];
  const double prefix_seconds = (double)clock() / CLOCKS_PER_SEC;
  const pid_t server = getpid();
  int count = 1, status;
  struct stat file;
  struct rusage usage;
  sigset_t child, usual;
  /* A fork would lose a second thread. The folder has two links besides those of the threads. */
  if (stat("/proc/self/task", &file) || file.st_nlink != 3) _exit(1);
  /* All forks would share a file that the tool has opened by now. */
  if (count_descriptors() != descriptors_at_start) _exit(1);
  find_slots();
  sigemptyset(&child);
  sigaddset(&child, SIGCHLD);
  sigprocmask(SIG_BLOCK, &child, &usual);
  void (*usual_handler)(int) = signal(SIGCHLD, wake);
  for (time_t last_used = time(0);;) {
    ppoll(watched, count, &(struct timespec){1, 0}, &usual);
    for (int index = count - 1; index > 0; index--) {
      /* The client sends nothing after its request, and only a hang-up is polled for. */
      if (watched[index].revents) kill(jobs[index], SIGKILL);
      if (wait4(jobs[index], &status, WNOHANG, &usage) <= 0) continue;
      char reply[128];
      int length = snprintf(reply, sizeof reply, "%d %f %f %ld", status, prefix_seconds,
                            seconds(usage.ru_utime) + seconds(usage.ru_stime), usage.ru_maxrss);
      send(watched[index].fd, reply, length, MSG_NOSIGNAL);
      close(watched[index].fd);
      count--;
      watched[index] = watched[count];
      jobs[index] = jobs[count];
    }
    if (count > 1) last_used = time(0);
    /* The janitor removes an idle tool's socket. The tool's own clock is for the case that the janitor was killed. */
    int is_unwanted = stat("socket", &file) || time(0) - last_used > atol(getenv("_KBUILD_PAUSE_SECONDS"));
    if (!watched[0].revents) {
      if (count == 1 && is_unwanted) _exit(0);
      continue;
    }
    int connection = accept(LISTENER, 0, 0);
    pid_t job = connection >= 0 && count <= MAX_JOBS ? fork() : -1;
    if (job == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != server) _exit(ODD_END);
      signal(SIGCHLD, usual_handler);
      sigprocmask(SIG_SETMASK, &usual, 0);
      for (int index = 0; index < count; index++) close(watched[index].fd);
      become_job(connection);
      close(connection);
      return;
    }
    if (job < 0) {
      close(connection);
      continue;
    }
    watched[count] = (struct pollfd){connection, 0, 0};
    jobs[count++] = job;
  }
}

/* A stream reads the prefix and then the job's text. The tool opens more streams to quote lines in its messages. */
struct stream { off64_t position; int is_the_parser; };

static ssize_t read_input(void *cookie, char *buffer, size_t size) {
  struct stream *stream = cookie;
  ssize_t length = pread(0, buffer, size, stream->position);
  if (length == 0 && stream->is_the_parser && job_text < 0) serve();
  if (length == 0 && job_text >= 0) length = pread(job_text, buffer, size, stream->position + job_shift);
  if (length > 0) stream->position += length;
  return length;
}

static int seek_input(void *cookie, off64_t *offset, int whence) {
  struct stream *stream = cookie;
  if (whence == SEEK_END) _exit(ODD_END);
  *offset = stream->position = *offset + (whence == SEEK_CUR ? stream->position : 0);
  return 0;
}

FILE *fopen(const char *path, const char *mode) {
  static int streams;
  FILE *(*real_fopen)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
  if (strcmp(path, "/proc/self/fd/200/input.ii")) return real_fopen(path, mode);
  struct stream *stream = calloc(1, sizeof *stream);
  stream->is_the_parser = streams++ == 0;
  return fopencookie(stream, "r", (cookie_io_functions_t){.read = read_input, .seek = seek_input});
}
