"""Live sources for tests: FIFOs and loopback servers that a thread writes to."""

import contextlib
import os
import socket
import threading

import av

TIMEOUT_SECONDS = 20  # Only a failing test waits this long.


@contextlib.contextmanager
def _run_writer(open_fn, chunks, *, stall):
    """Writes `chunks` on a thread. If `stall` is set, the file then stays open until the block ends."""
    exit_event = threading.Event()

    def write_chunks():
        with contextlib.suppress(OSError), open_fn() as file:
            for chunk in chunks:
                file.write(chunk)
                file.flush()
            if stall:
                exit_event.wait(TIMEOUT_SECONDS)

    thread = threading.Thread(target=write_chunks, daemon=True)
    thread.start()
    try:
        yield
    finally:
        exit_event.set()
        thread.join(TIMEOUT_SECONDS)


@contextlib.contextmanager
def serve_fifo(path, chunks, *, stall=False):
    """Creates the FIFO `path`, writes `chunks` to it, and yields `path`."""
    os.mkfifo(path)
    with _run_writer(lambda: open(path, "wb"), chunks, stall=stall):
        yield path
    os.unlink(path)


@contextlib.contextmanager
def serve_socket(chunks, *, stall=False, is_http=False):
    """Sends `chunks` to one client on the loopback interface, and yields "127.0.0.1:PORT"."""

    @contextlib.contextmanager
    def accept_client():
        connection, _ = server.accept()
        with connection, connection.makefile("rwb") as file:
            while is_http and file.readline().strip():
                pass
            yield file

    with socket.create_server(("127.0.0.1", 0)) as server, _run_writer(accept_client, chunks, stall=stall):
        yield f"127.0.0.1:{server.getsockname()[1]}"


def _answer_rtsp_requests(file, *, last_method, description=b""):
    """Accepts every request up to `last_method`, and returns the session description that the client announced."""
    method = None
    while method != last_method:
        method = file.readline().split()[0]
        headers = dict(line.split(b": ", 1) for line in iter(lambda: file.readline().strip(), b""))
        description = file.read(int(headers.get(b"Content-Length", 0))) or description
        body = description if method == b"DESCRIBE" else b""
        file.write(b"RTSP/1.0 200 OK\r\nSession: 1\r\nContent-Length: %d\r\n" % len(body))
        file.writelines(b"%s: %s\r\n" % (key, headers[key]) for key in (b"CSeq", b"Transport") if key in headers)
        file.write(b"\r\n" + body)
        file.flush()
    return description


def _publish_over_rtsp(path, url):
    with av.open(path) as source, av.open(url, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as target:
        streams = [target.add_stream_from_template(stream) for stream in source.streams]
        for packet in source.demux():
            if packet.size:
                packet.stream = streams[packet.stream_index]
                target.mux(packet)


@contextlib.contextmanager
def serve_rtsp(path):
    """Records the RTP packets that FFmpeg publishes for the video `path`, and yields a loopback URL that plays them."""

    @contextlib.contextmanager
    def accept_client(**request_options):
        connection, _ = server.accept()
        with connection, connection.makefile("rwb") as file:
            session["description"] = _answer_rtsp_requests(file, **request_options)
            yield file

    session = {}
    packets = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(TIMEOUT_SECONDS)
        url = f"rtsp://127.0.0.1:{server.getsockname()[1]}/clip"
        publisher = threading.Thread(target=_publish_over_rtsp, args=(path, url), daemon=True)
        publisher.start()
        with accept_client(last_method=b"RECORD") as file:
            while (header := file.read(4)).startswith(b"$"):
                packets.append(header + file.read(int.from_bytes(header[2:])))
        publisher.join(TIMEOUT_SECONDS)
        with _run_writer(lambda: accept_client(last_method=b"PLAY", **session), packets, stall=False):
            yield url


@contextlib.contextmanager
def reserve_closed_port():
    """Yields "127.0.0.1:PORT" for a port that rejects connections."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound_socket.getsockname()[1]}"


def encode_y4m_frames(frames):
    """Encodes the green channel of each frame as one chunk of a grayscale Y4M stream."""
    height, width = frames[0].shape[:2]
    chunks = [b"FRAME\n" + frame[..., 1].tobytes() for frame in frames]
    chunks[0] = f"YUV4MPEG2 W{width} H{height} F25:1 Cmono XCOLORRANGE=FULL\n".encode() + chunks[0]
    return chunks
