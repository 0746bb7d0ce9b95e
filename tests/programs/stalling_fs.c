/* stalling_fs FOLDER SWITCH MOUNTPOINT: shows FOLDER, and answers nothing while SWITCH exists. */
#define FUSE_USE_VERSION 31
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static int folder;
static const char *stall_switch;

static void wait_while_stalled(void)
{
	struct stat status;

	/* Not for ever: a test that fails has to be able to end what waits for us. */
	while (stat(stall_switch, &status) == 0 && time(NULL) < status.st_mtime + 90)
		usleep(10000);
}

static int get_status(const char *path, struct stat *status, struct fuse_file_info *file)
{
	wait_while_stalled();
	return fstatat(folder, path + 1, status, AT_EMPTY_PATH) ? -errno : 0;
}

static int open_file(const char *path, struct fuse_file_info *file)
{
	wait_while_stalled();
	file->keep_cache = 1; /* so that a target runs on */
	file->fh = openat(folder, path + 1, O_RDONLY);
	return 0;
}

static int read_file(const char *path, char *to, size_t size, off_t at, struct fuse_file_info *file)
{
	wait_while_stalled();
	return pread(file->fh, to, size, at);
}

static int flush_file(const char *path, struct fuse_file_info *file)
{
	wait_while_stalled();
	return 0;
}

int main(int argc, char **argv)
{
	struct fuse_operations operations = {
		.getattr = get_status, .open = open_file, .read = read_file, .flush = flush_file};
	char *arguments[] = {argv[0], "-f", "-o", "attr_timeout=0,entry_timeout=0", argv[3]};

	folder = open(argv[1], O_PATH);
	stall_switch = argv[2];
	return fuse_main(5, arguments, &operations, NULL);
}
