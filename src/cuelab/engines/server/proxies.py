"""Which proxy a server is reached through.

A proxy reads all of a plain HTTP request, key included. Of an HTTPS request it learns only the
host, since it relays an encrypted tunnel. So only HTTPS servers are reached through one.
"""

import ipaddress
import urllib.request
from urllib.parse import urlsplit

from cuelab.core.errors import CuelabError


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def proxy_for(url: str) -> str | None:
    """From HTTPS_PROXY or ALL_PROXY, in either case, unless NO_PROXY names the host."""
    parts = urlsplit(url)
    proxies = urllib.request.getproxies()
    proxy = proxies.get("https") or proxies.get("all")
    if parts.scheme != "https" or not proxy or urllib.request.proxy_bypass(parts.netloc):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    try:
        address = urlsplit(proxy)
        is_valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        # The value is not quoted, since it may hold a password.
        raise CuelabError(
            "The proxy in HTTPS_PROXY or ALL_PROXY must be like http://HOST:PORT. To go without "
            f"it, add {parts.hostname} to NO_PROXY."
        )
    return proxy
