/* WebP, through libwebp. A still image is read as an animation of one frame. */
#include <webp/demux.h>

#include "image/decoder.h"

/* The demuxer has checked that the frame lies within the canvas. */
static mach_status read_frame(const WebPIterator *frame, decoding *d) {
    size_t line = (size_t)d->image.size.width * 4,
           start = frame->y_offset * line + (size_t)frame->x_offset * 4;
    if (WebPDecodeRGBAInto(frame->fragment.bytes, frame->fragment.size, d->image.pixels + start,
                           d->image.size.height * line - start, (int)line))
        return MACH_OK;
    return decoding_damaged(d, "its pixels do not decode");
}

static mach_status read_pixels(const WebPDemuxer *file, decoding *d) {
    TRY(decoding_allocate(d, WebPDemuxGetI(file, WEBP_FF_CANVAS_WIDTH),
                          WebPDemuxGetI(file, WEBP_FF_CANVAS_HEIGHT), 4));
    WebPChunkIterator exif;
    if (WebPDemuxGetChunk(file, "EXIF", 1, &exif)) decoding_read_exif(d, exif.chunk.bytes, exif.chunk.size);
    WebPDemuxReleaseChunkIterator(&exif);

    WebPIterator frame;
    mach_status status =
        WebPDemuxGetFrame(file, 1, &frame) ? read_frame(&frame, d) : decoding_damaged(d, "it has no frame");
    WebPDemuxReleaseIterator(&frame);
    return status;
}

mach_status decode_webp(decoding *d) {
    WebPDemuxer *file = WebPDemux(&(WebPData){d->bytes, d->size});
    if (!file) return decoding_damaged(d, "it is cut off, or its chunks make no sense");
    mach_status status = read_pixels(file, d);
    WebPDemuxDelete(file);
    return status;
}
