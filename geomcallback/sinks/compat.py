"""The private attributes of TensorBoard's writer that we use. tests/sinks/test_tensorboard.py covers each."""

from typing import TYPE_CHECKING

from geomcallback.history.files import truncate_on_failure

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class SharedEventFile:
    """The event file of a trainer's SummaryWriter.

    TensorBoard's Python loader follows one live file in a directory, so our events must join the trainer's file.
    The writer's public methods would write them on its thread, where one failure ends that thread for good and
    the trainer's next write raises.
    """

    def __init__(self, writer: "SummaryWriter") -> None:
        event_writer = writer._get_file_writer().event_writer
        self.url: str = event_writer._file_name
        self._async_writer = event_writer._async_writer

    def try_append(self, records: list[bytes]) -> bool:
        """Write `records` on the calling thread. Return False, with nothing written, if the writer is closed."""
        writer = self._async_writer
        with writer._lock:
            if writer._closed:
                return False
            writer._check_worker_status()
            writer._byte_queue.join()
            with truncate_on_failure(self.url):
                for record in records:
                    writer._writer.write(record)
                writer._writer.flush()
        return True
