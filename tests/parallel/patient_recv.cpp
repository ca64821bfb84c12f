// Preloaded into the tests' ranks. MLX's ring polls its sockets without a pause, so where ranks
// share cores, the one that waits takes the time of the one it waits for. This `recv` gives the
// same results, but before it says "nothing yet" it sleeps until there is data, or for 0.3 ms.
#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

ssize_t recv(int socket, void* data, size_t size, int flags) {
  ssize_t received = recvfrom(socket, data, size, flags, nullptr, nullptr);
  if (received < 0 && errno == EAGAIN) {
    pollfd readable = {socket, POLLIN};
    timespec longest = {0, 300'000};
    ppoll(&readable, 1, &longest, nullptr);
    errno = EAGAIN;
  }
  return received;
}
