/* The rule for remote images, as a function. Nothing here opens a socket. */
#include <arpa/inet.h>
#include <stdio.h>

#include "base/scratch.h"
#include "server/fetch.h"

static bool is_public(const char *text) {
    struct sockaddr_in v4 = {.sin_family = AF_INET};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6};
    if (inet_pton(AF_INET, text, &v4.sin_addr) == 1) return address_is_public((struct sockaddr *)&v4);
    assert_int_equal(inet_pton(AF_INET6, text, &v6.sin6_addr), 1);
    return address_is_public((struct sockaddr *)&v6);
}

/* An IPv4 address counts the same inside an IPv6 one. */
static void expect(bool public, const char *list) {
    static const char *const wrappings[] = {"", "::ffff:", "64:ff9b::"};
    for (size_t size; (size = strcspn(list, " ")); list += size + (list[size] == ' ')) {
        for (int i = 0; i < (memchr(list, ':', size) ? 1 : 3); i++) {
            char text[64];
            snprintf(text, sizeof text, "%s%.*s", wrappings[i], (int)size, list);
            if (is_public(text) != public) fail_msg("%s is judged wrongly", text);
        }
    }
}

static void the_ends_of_each_reserved_block_are_refused(void **state) {
    (void)state;
    expect(
        false,
        "0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 127.255.255.255 "
        "169.254.0.0 169.254.255.255 172.16.0.0 172.31.255.255 192.0.0.1 192.0.2.1 192.168.0.0 "
        "192.168.255.255 "
        "198.18.0.0 198.19.255.255 198.51.100.1 203.0.113.1 224.0.0.0 240.0.0.1 255.255.255.255");
    expect(false,
           ":: ::1 ::7f00:1 64:ff9b:1::1 fc00:: fdff::1 fe80::1 febf::1 fec0::1 ff02::1 2001::1 2001:1ff::1 "
           "2001:db8::1 2002:7f00:1:: 3fff::1 1fff::1 4000::");
    assert_false(address_is_public(&(struct sockaddr){.sa_family = AF_UNIX}));
}

static void their_neighbours_pass(void **state) {
    (void)state;
    expect(
        true,
        "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 169.253.255.255 "
        "169.255.0.0 172.15.255.255 172.32.0.0 192.167.255.255 192.169.0.0 198.20.0.0 223.255.255.255");
    expect(true, "2001:200:: 2001:db9:: 2003:: 2600::");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_ends_of_each_reserved_block_are_refused),
        cmocka_unit_test(their_neighbours_pass),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
