"""A matplotlib figure for users to look at. Importing this loads matplotlib."""

import io

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """A plain `Figure` shows in a notebook only after pyplot has drawn something there."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()
