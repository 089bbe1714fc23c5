/* Linked ahead of the real rule in `mach-scripted`, so that tests can fetch images from their own mock. The
 * one public address is then the port of 127.0.0.1 that MACH_TEST_PUBLIC_PORT names. */
#include <netinet/in.h>
#include <stdlib.h>

#include "server/fetch.h"

bool address_is_public(const struct sockaddr *address) {
    const struct sockaddr_in *v4 = (const struct sockaddr_in *)address;
    const char *port = getenv("MACH_TEST_PUBLIC_PORT");
    return port && address->sa_family == AF_INET && ntohl(v4->sin_addr.s_addr) == INADDR_LOOPBACK &&
           ntohs(v4->sin_port) == strtol(port, NULL, 10);
}
